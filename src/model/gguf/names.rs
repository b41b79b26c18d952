//! What the names of GGUF files say: which are models, their parts, and their quantisation.

use std::collections::BTreeSet;

/// llama.cpp's marks for the draft heads of speculative decoding.
const DRAFT_MARKS: [&str; 4] = ["mtp-", "eagle3-", "dflash-", "dspark-"];

/// All the files of the model that this one belongs to.
pub fn part_names(name: &str) -> Vec<String> {
    match split_name(name) {
        Some((stem, _, count)) => {
            (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect()
        }
        None => vec![name.to_owned()],
    }
}

/// The first file of each language model among these files.
pub fn models_among(names: &[String]) -> Vec<&str> {
    let is_candidate = |name: &&str| {
        name.ends_with(".gguf")
            && !name.contains("mmproj")
            && split_name(name).is_none_or(|(_, part, _)| part == 1)
    };
    let candidates = names.iter().map(String::as_str).filter(is_candidate);
    let (companions, models): (Vec<_>, _) = candidates.partition(|name| is_companion(name));
    // With no model to accompany, the mark is a part of the model's own name.
    if models.is_empty() { companions } else { models }
}

/// A draft head, an importance matrix, or the `._` file that macOS writes beside a copy.
fn is_companion(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    // Models that were quantised with an importance matrix often say so.
    let is_matrix = name.contains("imatrix") && !names_a_quantisation(name);
    is_matrix || name.starts_with("._") || DRAFT_MARKS.iter().any(|mark| name.contains(mark))
}

fn names_a_quantisation(name: &str) -> bool {
    name.to_lowercase().split(['-', '.', '_']).any(|word| {
        let bits = word.trim_start_matches(['i', 't']).strip_prefix('q');
        bits.is_some_and(|bits| bits.parse::<u8>().is_ok())
    })
}

/// The models with `tag` in their name, in any case. It must be whole words, so that F16 is not
/// BF16 and Q6_K is not Q6_K_L.
pub fn tagged<'a>(models: &[&'a str], tag: &str) -> Vec<&'a str> {
    let after = |separator: char| -> Vec<_> {
        let wanted = format!("{separator}{}-", dashed(tag));
        let has_tag = |name: &&str| format!("-{}-", dashed(name)).contains(&wanted);
        models.iter().copied().filter(has_tag).collect()
    };
    let mut found = after('-');
    if found.is_empty() {
        found = after('_');
    }
    // Other names may only add words to the plain one, as `m-UD-Q4_K_M` does to `m-Q4_K_M`.
    let is_plain = |name: &&str| {
        let own = words(name);
        let extends = |other: BTreeSet<_>| other.len() > own.len() && other.is_superset(&own);
        found.iter().all(|other| other == name || extends(words(other)))
    };
    found.iter().copied().find(is_plain).map_or_else(|| found.clone(), |plain| vec![plain])
}

fn dashed(text: &str) -> String {
    text.to_lowercase().replace(['.', '/'], "-")
}

fn words(name: &str) -> BTreeSet<String> {
    let stem = split_name(name).map_or(name.trim_end_matches(".gguf"), |(stem, ..)| stem);
    // A dot may be part of a version, and version 3.1 is no variant of version 3.
    stem.to_lowercase().split(['-', '/']).map(Into::into).collect()
}

fn split_name(name: &str) -> Option<(&str, u16, u16)> {
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    let number = |digits: &str| digits.parse().ok().filter(|&n| digits.len() == 5 && n > 0);
    Some((stem, number(part)?, number(count)?))
}
