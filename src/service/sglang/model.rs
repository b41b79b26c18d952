//! The server's knowledge of SGLang's model, from what the plug-in reports.

use std::collections::HashSet;
use std::sync::Arc;

use super::plugin::{ModelReport, total_bytes};
use super::process::Process;
use crate::config::Config;
use crate::domain::{ChatTraits, Digest, ErrorKind, Fingerprint, Token, TokenKind, Vocabulary};
use crate::layout::Layout;
use crate::model::GenerationConfig;
use crate::prompt::Markers;
use crate::service::model::{ModelInfo, template};
use crate::worker::Workshop;

pub fn study(
    config: &Config,
    process: &Process,
    report: &ModelReport,
) -> (ModelInfo, Arc<Workshop>) {
    let source = report.chat_template.as_deref().unwrap_or_default();
    let mut traits = ChatTraits {
        bos: report.bos.clone(),
        eos: report.eos.clone(),
        adds_bos: report.adds_bos,
        format: None,
    };
    let workshop = Workshop::new(source, &mut traits, |markers| vocabulary(report, markers));
    let vocabulary = workshop.vocabulary.clone();
    let tokenizer = blake3::hash(report.spellings.join(" ").as_bytes()).into();
    let (fingerprint, layout) = match &process.findings.state {
        Some(state) => (
            Fingerprint {
                weights: state.weights,
                tokenizer,
                cache_type: state.cache_type.clone(),
                layout: state.layout.clone(),
            },
            Layout::of_sizes(total_bytes(&state.row_planes), total_bytes(&state.checkpoint_planes)),
        ),
        None => (
            Fingerprint {
                weights: Digest([0; 32]),
                tokenizer,
                cache_type: "none".into(),
                layout: "SGLang without state".into(),
            },
            Layout::of_sizes(0, 0),
        ),
    };
    let longest_prompt = process.report.max_req_input_len.unwrap_or(u32::MAX);
    let no_embeddings = "a model that SGLang serves for generation gives no embeddings";
    let model = ModelInfo {
        served_name: process.model.id.clone(),
        path: config.model.path.clone(),
        // SGLang answers the route that tells these.
        model_type: String::new(),
        architectures: Vec::new(),
        generation: GenerationConfig::from_json(&report.sampling),
        context_length: process.model.max_model_len.min(longest_prompt),
        infill: None,
        projector: None,
        pooling: Err(ErrorKind::Unsupported.because(no_embeddings)),
        fingerprint,
        footprint: layout.footprint(0).unwrap_or_default(),
        layout,
        most_checkpoints: 0,
        checkpoint_step: 0,
        template: template(config, source, &traits, &vocabulary),
        added_tokens: None,
        longest_token_bytes: vocabulary.longest_spelling(),
        vocabulary,
    };
    (model, workshop)
}

fn vocabulary(report: &ModelReport, markers: &Markers) -> Vocabulary {
    let [added, controls, ends] = [&report.added, &report.controls, &report.ends]
        .map(|tokens| HashSet::<Token>::from_iter(tokens.iter().copied()));
    let mut vocabulary = Vocabulary::default();
    for (token, spelling) in (0..).zip(&report.spellings) {
        let spelling = hex::decode(spelling).unwrap_or_default();
        let is_control = controls.contains(&token);
        let kind = if ends.contains(&token) {
            TokenKind::EndOfTurn
        } else if added.contains(&token) && markers.has(&spelling, is_control) {
            TokenKind::Marker
        } else if is_control {
            TokenKind::Control
        } else {
            TokenKind::Text
        };
        vocabulary.push(&spelling, kind);
    }
    vocabulary
}
