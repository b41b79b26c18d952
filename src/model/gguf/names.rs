//! What the names of GGUF files say: which are models, their parts, and their quantisation.

use std::collections::BTreeSet;

/// llama.cpp's marks for the draft heads of speculative decoding.
const DRAFT_MARKS: [&str; 4] = ["mtp-", "eagle3-", "dflash-", "dspark-"];

/// A projector's precisions, the most wanted first.
const PRECISIONS: [&str; 4] = ["f16", "bf16", "q8_0", "f32"];
/// Words that tell nothing of which model a file belongs to.
const FILLERS: [&str; 9] = ["mmproj", "model", "f16", "bf16", "fp16", "f32", "fp32", "ud", "i1"];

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

/// The projector of `model` among these files. Another model's might fit it and show it nonsense, so
/// a projector must have the model's name, unless it has none and all these models have one name.
pub fn projector_among<'a>(names: &'a [String], model: &str) -> Option<&'a str> {
    let own = title(model);
    let is_alone = models_among(names).into_iter().all(|other| title(other) == own);
    let suits = |name: &&str| {
        let is_projector =
            name.ends_with(".gguf") && name.contains("mmproj") && !is_companion(name);
        is_projector && (title(name) == own || title(name).is_empty() && is_alone)
    };
    let rank = |name: &&str| {
        let has = |precision: &&str| !tagged(&[name], precision).is_empty();
        PRECISIONS.iter().position(has).unwrap_or(PRECISIONS.len())
    };
    names.iter().map(String::as_str).filter(suits).min_by_key(rank)
}

/// The words of a file's name that say which model it is, whatever its quantisation.
fn title(path: &str) -> Vec<String> {
    let name = path.rsplit('/').next().unwrap_or(path);
    let stem = split_name(name).map_or(name.trim_end_matches(".gguf"), |(stem, ..)| stem);
    let stem = stem.to_lowercase();
    // What follows a quantisation's first word, as in Q4_K_M, belongs to it.
    let is_telling = |word: &&str| !names_a_quantisation(word) && !word.starts_with("mxfp");
    let words = stem.split(['-', '.']).flat_map(|part| part.split('_').take_while(is_telling));
    words.filter(|word| !FILLERS.contains(word)).map(String::from).collect()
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

#[test]
fn a_projector_is_taken_only_for_the_model_that_it_is_named_for() {
    // The first file is the model.
    for (files, expected) in [
        (
            "m-3.1-Q4_K_M.gguf m-3.1-UD-Q8_K_XL.gguf mmproj-BF16.gguf mmproj-F16.gguf",
            Some("mmproj-F16.gguf"),
        ),
        (
            "Q8_0/m-Q8_0-00001-of-00002.gguf m-BF16.gguf mmproj-model-f16.gguf",
            Some("mmproj-model-f16.gguf"),
        ),
        (
            "m.Q8_0.gguf other-Q8_0.gguf m.mmproj-Q8_0.gguf mmproj-other-f16.gguf",
            Some("m.mmproj-Q8_0.gguf"),
        ),
        ("m-Q8_0.gguf other-Q8_0.gguf mmproj-F16.gguf", None),
        ("m-4b-Q8_0.gguf mmproj-m-vl-4b-F16.gguf ._mmproj-F16.gguf", None),
    ] {
        let names = Vec::from_iter(files.split(' ').map(String::from));
        assert_eq!(projector_among(&names, &names[0]), expected, "{files}");
    }
}
