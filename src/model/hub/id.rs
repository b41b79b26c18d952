//! `owner/name[@revision][:file]`, and which of a repository's files that means. No I/O.

use anyhow::{Result, bail};

use crate::model::{convert, gguf};

#[derive(Debug, PartialEq)]
pub struct ModelId {
    pub repository: String,
    pub revision: String,
    /// A GGUF file's name, or a part of it such as `Q4_K_M`.
    selector: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Choice {
    /// The parts of one model, in order.
    Gguf(Vec<String>),
    /// The files beside the weights, which name the rest.
    Safetensors(Vec<String>),
}

impl ModelId {
    pub fn parse(text: &str) -> Option<Self> {
        let (rest, selector) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let (repository, revision) = rest.split_once('@').unwrap_or((rest, "main"));
        let valid = repository.matches('/').count() == 1
            && is_plain_path(repository)
            && is_plain_path(revision)
            && !repository.ends_with(".gguf")
            && !repository.ends_with(".safetensors")
            && selector != Some("");
        valid.then(|| Self {
            repository: repository.into(),
            revision: revision.into(),
            selector: selector.map(Into::into),
        })
    }

    pub fn choose(&self, files: &[String]) -> Result<Choice> {
        let repository = &self.repository;
        let has = |name: &str| files.iter().any(|file| file == name);
        if self.selector.is_none() && (has(convert::WEIGHTS) || has(convert::INDEX)) {
            let present = convert::SIDE_FILES.into_iter().filter(|name| has(name));
            return Ok(Choice::Safetensors(present.map(Into::into).collect()));
        }
        let models = gguf::models_among(files);
        match self.matching(&models)[..] {
            [only] => Ok(Choice::Gguf(gguf::part_names(only))),
            [] if models.is_empty() && self.selector.is_none() => bail!(
                "{repository} has neither {} nor a GGUF file; use a repository that has one",
                convert::WEIGHTS
            ),
            [] if models.is_empty() => {
                bail!("{repository} has no GGUF file; leave out the colon and what follows it")
            }
            [] => bail!("no GGUF file of {repository} has that name; it has {}", models.join(", ")),
            ref several => bail!(
                "{repository} has several GGUF files; choose one with --model-path \
                 {repository}:FILE, from {}",
                several.join(", ")
            ),
        }
    }

    fn matching<'a>(&self, models: &[&'a str]) -> Vec<&'a str> {
        let Some(selector) = &self.selector else { return models.to_vec() };
        if let Some(exact) = models.iter().find(|name| *name == selector) {
            return vec![exact];
        }
        // Whole words only, so that F16 is not BF16 and Q6_K is not Q6_K_L.
        let words = |text: &str| format!("-{}-", text.to_lowercase().replace(['.', '/'], "-"));
        models.iter().copied().filter(|name| words(name).contains(&words(selector))).collect()
    }
}

/// Whether this is safe both below a folder and in a URL.
pub fn is_plain_path(path: &str) -> bool {
    path.split('/').all(|segment| {
        !segment.is_empty()
            && !segment.starts_with('.')
            && segment.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+=,".contains(c))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(id: &str, files: &[&str]) -> Result<Choice> {
        let files: Vec<_> = files.iter().map(|file| file.to_string()).collect();
        ModelId::parse(id).unwrap().choose(&files)
    }

    #[test]
    fn a_mistyped_path_is_not_taken_for_a_hub_id() {
        for path in ["model", "./model", "../a", "/a", "~/a", "a/b/c", "a/b.gguf", "a/b@../c"] {
            assert_eq!(ModelId::parse(path), None, "{path}");
        }
        assert_eq!(ModelId::parse("a/b@refs/pr/1:Q8_0").unwrap().revision, "refs/pr/1");
    }

    #[test]
    fn a_selector_matches_whole_words_in_any_case() {
        let files =
            ["m-F16.gguf", "m-BF16.gguf", "m.Q6_K.gguf", "m.Q6_K_L.gguf", "mmproj-F16.gguf"];
        for (id, file) in [("a/b:f16", 0), ("a/b:Q6_K", 2), ("a/b:m.Q6_K_L.gguf", 3)] {
            assert_eq!(choose(id, &files).unwrap(), Choice::Gguf(vec![files[file].into()]));
        }
        for id in ["a/b", "a/b:Q4_0"] {
            assert!(choose(id, &files).unwrap_err().to_string().contains("m-BF16.gguf"));
        }
    }

    #[test]
    fn a_split_model_is_one_choice() {
        let files = ["Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"];
        assert_eq!(choose("a/b", &files).unwrap(), Choice::Gguf(files.map(Into::into).into()));
    }
}
