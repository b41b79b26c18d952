//! `owner/name[@revision][:file]`, and which of a repository's files that means. No I/O.

use anyhow::{Result, bail};

use crate::model::{convert, gguf, pooling};

/// What llama.cpp takes when none is named, in its order.
const DEFAULT_QUANTISATIONS: [&str; 2] = ["Q4_K_M", "Q8_0"];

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
            let present =
                convert::SIDE_FILES.into_iter().chain(pooling::FILES).filter(|name| has(name));
            return Ok(Choice::Safetensors(present.map(Into::into).collect()));
        }
        let models = gguf::models_among(files);
        match self.matching(files, &models)[..] {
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

    fn matching<'a>(&self, files: &'a [String], models: &[&'a str]) -> Vec<&'a str> {
        let Some(selector) = &self.selector else {
            let mut by_default = DEFAULT_QUANTISATIONS.iter().map(|tag| gguf::tagged(models, tag));
            return by_default.find(|found| !found.is_empty()).unwrap_or_else(|| models.to_vec());
        };
        // A whole name is taken at its word, since a model's name may look like a draft head's.
        match files.iter().find(|name| *name == selector && name.ends_with(".gguf")) {
            Some(exact) => vec![exact],
            None => gguf::tagged(models, selector),
        }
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
    fn the_model_is_found_among_the_files_that_repositories_hold() {
        // The first file is the one to find.
        for (id, files) in [
            ("a/b", "m-Q4_K_M.gguf m-Q8_0.gguf m-Q4_K_S.gguf"),
            ("a/b", "m.q8_0.gguf m.f16.gguf mtp-m.Q4_K_M.gguf"),
            ("a/b", "m-F16.gguf eagle3-m-Q8_0.gguf dflash-m.gguf dspark-m.gguf m-mtp-Q8_0.gguf"),
            ("a/b", "m-F16.gguf imatrix_unsloth.gguf m.imatrix.gguf ._m-F16.gguf"),
            ("a/b", "mtp-builds/m-F16.gguf imatrix.gguf"),
            ("a/b", "m-Q4_K_M.gguf m-UD-Q4_K_M.gguf MTP/m-Q4_K_M-MTP.gguf"),
            ("a/b", "m-mtp-Q4_K_M.gguf m-mtp-Q8_0.gguf mmproj-Q4_K_M.gguf"),
            ("a/b:Q4_K_M", "m_q4_k_m.gguf m_q4_k_s.gguf"),
            ("a/b:f16", "m_f16.gguf m_bf16.gguf"),
            ("a/b:Q4_0", "m-Q4_0.gguf other_q4_0.gguf"),
            ("a/b:IQ4_XS", "m-imatrix-IQ4_XS.gguf m-Q8_0.gguf imatrix.gguf"),
            ("a/b:m-mtp-Q8_0.gguf", "m-mtp-Q8_0.gguf m-Q8_0.gguf"),
        ] {
            let mut files: Vec<_> = files.split(' ').collect();
            let expected = Choice::Gguf(vec![files[0].into()]);
            files.reverse();
            assert_eq!(choose(id, &files).unwrap(), expected);
        }
    }

    #[test]
    fn a_choice_between_different_models_is_left_to_the_user() {
        for files in [["m-1b-Q8_0.gguf", "m-7b-Q8_0.gguf"], ["m-3-Q8_0.gguf", "m-3.1-Q8_0.gguf"]] {
            assert!(choose("a/b", &files).unwrap_err().to_string().contains(&files.join(", ")));
        }
    }

    #[test]
    fn a_split_model_is_one_choice() {
        let files = ["Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"];
        assert_eq!(choose("a/b", &files).unwrap(), Choice::Gguf(files.map(Into::into).into()));
    }
}
