//! A progress bar on a terminal, and nothing anywhere else.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub fn bytes(label: &str, total: u64) -> ProgressBar {
    let template = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
    ProgressBar::new(total)
        .with_style(ProgressStyle::with_template(template).expect("the template is valid"))
        .with_message(label.to_owned())
        .with_finish(ProgressFinish::AndClear)
}
