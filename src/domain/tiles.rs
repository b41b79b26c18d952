//! Pictures among a prompt's tokens. Pure, and part of the stored format.
//!
//! A projector makes a picture into one or more *tiles*, with ordinary tokens around them. Each row
//! of a tile has a *picture token*: an id above any vocabulary, drawn from the picture's key. So
//! prompts match as plain lists of ids, and the ids' upper bits say where each row lies. A prompt is
//! never cut inside a tile, so a match takes all of a tile's ids.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Digest, Token};

const PICTURE: Token = 1 << 31;
const OPENS_TILE: Token = 1 << 30;
/// The tile's rows share one position, and differ in their line and column.
const ON_GRID: Token = 1 << 29;
const OPENS_LINE: Token = 1 << 28;
const DRAWN: Token = OPENS_LINE - 1;

pub fn is_picture_token(token: Token) -> bool {
    token & PICTURE != 0
}

/// The last place at or before `at` where `tokens` may be cut.
pub fn cut_before(tokens: &[Token], mut at: u32) -> u32 {
    let goes_on = |token: &Token| token & (PICTURE | OPENS_TILE) == PICTURE;
    while at > 0 && tokens.get(at as usize).is_some_and(goes_on) {
        at -= 1;
    }
    at
}

/// A part of what a projector makes of a picture.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Stretch {
    Text(Vec<Token>),
    /// It has `columns` if it lies on a grid.
    Tile {
        rows: u32,
        columns: Option<u32>,
    },
}

/// The tokens of the picture that has this key.
pub fn picture_tokens(key: Digest, stretches: &[Stretch]) -> Vec<Token> {
    let mut drawn = blake3::Hasher::new_keyed(&key.0).finalize_xof();
    let mut tokens = Vec::new();
    for stretch in stretches {
        match *stretch {
            Stretch::Text(ref text) => tokens.extend(text),
            Stretch::Tile { rows, columns } => tokens.extend((0..rows).map(|row| {
                let mut bytes = [0; 4];
                drawn.fill(&mut bytes);
                let tile = if row == 0 { OPENS_TILE } else { 0 };
                let grid = match columns {
                    Some(columns) if row % columns == 0 => ON_GRID | OPENS_LINE,
                    Some(_) => ON_GRID,
                    None => 0,
                };
                PICTURE | tile | grid | (Token::from_le_bytes(bytes) & DRAWN)
            })),
        }
    }
    tokens
}

/// Where the model takes a row to be. Off a grid, the three are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub time: u32,
    pub line: u32,
    pub column: u32,
}

/// The tiles of one prompt, in order. Rows after its end are text.
#[derive(Clone, Debug, Default)]
pub struct Tiles(Vec<Tile>);

#[derive(Clone, Debug)]
struct Tile {
    rows: Range<u32>,
    columns: Option<u32>,
    /// That of its first row.
    time: u32,
}

impl Tile {
    /// A grid takes as long as its longer side.
    fn end_time(&self) -> u32 {
        let rows = self.rows.len() as u32;
        self.time + self.columns.map_or(rows, |columns| columns.max(rows.div_ceil(columns)))
    }
}

impl Tiles {
    pub fn of(tokens: &[Token]) -> Self {
        let mut tiles = Self::default();
        let mut row = 0;
        let is_same_tile = |&before: &Token, &token: &Token| {
            is_picture_token(before) && token & (PICTURE | OPENS_TILE) == PICTURE
        };
        for run in tokens.chunk_by(is_same_tile) {
            let rows = row..row + run.len() as u32;
            row = rows.end;
            if is_picture_token(run[0]) {
                let first_line =
                    1 + run[1..].iter().take_while(|&&it| it & OPENS_LINE == 0).count();
                let columns = (run[0] & ON_GRID != 0).then_some(first_line as u32);
                let time = tiles.position(rows.start).time;
                tiles.0.push(Tile { rows, columns, time });
            }
        }
        tiles
    }

    pub fn has_grid(&self) -> bool {
        self.0.iter().any(|tile| tile.columns.is_some())
    }

    /// The rows of the tile that has this row, or else of the next one.
    pub fn from(&self, row: u32) -> Option<Range<u32>> {
        Some(self.0.get(self.0.partition_point(|tile| tile.rows.end <= row))?.rows.clone())
    }

    /// The first place at or after `at` where the prompt may be cut.
    pub fn cut_after(&self, at: u32) -> u32 {
        self.from(at).filter(|rows| rows.start < at).map_or(at, |rows| rows.end)
    }

    pub fn position(&self, row: u32) -> Position {
        let plain = |time| Position { time, line: time, column: time };
        let begun = &self.0[..self.0.partition_point(|tile| tile.rows.start <= row)];
        match begun.last() {
            None => plain(row),
            Some(tile) if tile.rows.end <= row => plain(tile.end_time() + (row - tile.rows.end)),
            Some(&Tile { ref rows, columns: None, time }) => plain(time + (row - rows.start)),
            Some(&Tile { ref rows, columns: Some(columns), time }) => {
                let index = row - rows.start;
                Position { time, line: time + index / columns, column: time + index % columns }
            }
        }
    }

    /// One more than the latest time among the first `length` rows.
    pub fn time_after(&self, length: u32) -> u32 {
        length.checked_sub(1).map_or(0, |last| self.position(last).time + 1)
    }

    /// How many rows come before this time.
    pub fn rows_before(&self, time: u32) -> u32 {
        match self.0.iter().rfind(|tile| tile.columns.is_some() && tile.time < time) {
            Some(grid) => grid.rows.end + time.saturating_sub(grid.end_time()),
            None => time,
        }
    }
}

#[test]
fn a_grid_takes_as_long_as_its_longer_side_and_is_never_cut() {
    let grid = Stretch::Tile { rows: 6, columns: Some(3) };
    let plain = Stretch::Tile { rows: 2, columns: None };
    let stretches = [Stretch::Text(vec![7]), grid, plain, Stretch::Text(vec![8])];
    let tokens = picture_tokens(Digest([1; 32]), &stretches);
    let tiles = Tiles::of(&tokens);

    let places = (0..11).map(|row| tiles.position(row)).map(|it| (it.time, it.line, it.column));
    let on_grid = [(1, 1, 1), (1, 1, 2), (1, 1, 3), (1, 2, 1), (1, 2, 2), (1, 2, 3)];
    let after = [4, 5, 6, 7].map(|time| (time, time, time));
    assert_eq!(Vec::from_iter(places), [&[(0, 0, 0)], &on_grid[..], &after].concat());
    assert_eq!([1, 2, 6, 7, 8, 9].map(|at| cut_before(&tokens, at)), [1, 1, 1, 7, 7, 9]);
    assert_eq!([1, 2, 6, 7, 8, 9].map(|at| tiles.cut_after(at)), [1, 7, 7, 7, 9, 9]);
    assert_eq!(
        [0, 1, 7, 8, 10].map(|rows| tiles.rows_before(tiles.time_after(rows))),
        [0, 1, 7, 8, 10]
    );
    // A slot that holds only the start of a tile has its rows in the same places.
    assert_eq!(Tiles::of(&tokens[..3]).position(2), tiles.position(2));
    assert_ne!(picture_tokens(Digest([2; 32]), &stretches)[1], tokens[1]);
}
