//! The Mamba2 mixer, which pure and hybrid models share.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::architecture::Layer;
use super::plan::{Plan, Rows};
use super::settings::Settings;

pub struct Mixer {
    /// Its name within a layer of the checkpoint.
    pub module: &'static str,
    pub inner: usize,
    pub heads: usize,
    pub groups: usize,
    pub state: usize,
    pub kernel: usize,
}

impl Mixer {
    pub fn describe(&self, config: &Settings, plan: &mut Plan) -> Result<()> {
        ensure!(
            self.inner.is_multiple_of(self.heads) && self.heads.is_multiple_of(self.groups),
            "config.json has Mamba heads and groups that do not divide the layer"
        );
        // The engine does not clamp the time step. An infinite bound is not a JSON number.
        if let Some((low, high)) = config.get::<(f64, Value)>("time_step_limit")?
            && (low > 0.0 || high.is_number())
        {
            return Err(config.unsupported("time_step_limit"));
        }
        plan.set_size("ssm.conv_kernel", self.kernel);
        plan.set_size("ssm.inner_size", self.inner);
        plan.set_size("ssm.state_size", self.state);
        plan.set_size("ssm.time_step_rank", self.heads);
        plan.set_size("ssm.group_count", self.groups);
        Ok(())
    }

    pub fn add(&self, layer: &mut Layer) -> Result<()> {
        let Self { module, inner, heads, groups, state, kernel } = *self;
        let (width, channels) = (layer.width, inner + 2 * groups * state);
        let projected = inner + channels + heads;
        layer.matrix("ssm_in", &format!("{module}.in_proj"), &[projected, width], Rows::Same)?;
        layer.matrix("ssm_out", &format!("{module}.out_proj"), &[width, inner], Rows::Same)?;

        let has_bias = layer.plan.has(&layer.source(&format!("{module}.conv1d.bias")));
        let mut read = |name: &str, shape: &[usize]| {
            layer.plan.read(&layer.source(&format!("{module}.{name}")), shape)
        };
        let filter = read("conv1d.weight", &[channels, 1, kernel])?;
        let bias = if has_bias { read("conv1d.bias", &[channels])? } else { vec![0.0; channels] };
        let decay =
            read("A_log", &[heads])?.iter().map(|log| -f64::from(*log).exp() as f32).collect();
        let small = [
            ("ssm_conv1d.weight", vec![channels, kernel], filter),
            ("ssm_conv1d.bias", vec![channels], bias),
            ("ssm_dt.bias", vec![heads], read("dt_bias", &[heads])?),
            ("ssm_a", vec![heads, 1], decay),
            ("ssm_d", vec![heads, 1], read("D", &[heads])?),
            ("ssm_norm.weight", vec![groups, inner / groups], read("norm.weight", &[inner])?),
        ];
        for (name, shape, values) in small {
            layer.plan.values(&layer.target(name), &shape, values);
        }
        Ok(())
    }
}
