//! Finds the GPUs, shares a model out between them and the CPU, and tells the engine the result.

use std::ffi::{CStr, CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use anyhow::{Context, ensure};
use llama_cpp_sys_2 as ffi;

use super::{context, cpu, log, model};
use crate::config::{EngineConfig, Gpu, Offload};

/// The first that finds a device is used. A CUDA library is there only if its user has built it.
const LIBRARIES: [&str; 2] = ["libggml-cuda.so", "libggml-vulkan.so"];
/// What is left free on each device, for its driver and for other programs.
const MARGIN: u64 = 1 << 30;

type Device = ffi::ggml_backend_dev_t;

unsafe extern "C" {
    fn snapserve_addressable_context(
        path: *const c_char,
        weights: ffi::llama_model_params,
        slots: *const ffi::llama_context_params,
        as_trained: *mut ffi::llama_model_kv_override,
    ) -> u32;
}

/// At least one.
pub struct Gpus(Vec<Device>);

/// An integrated GPU is seldom faster than our kernels, and never as exact, so it must be asked for.
pub fn find_gpus(allows_integrated: bool) -> anyhow::Result<Gpus> {
    log::install();
    load_library()?;
    let mut found = devices_of(ffi::GGML_BACKEND_DEVICE_TYPE_GPU);
    if found.is_empty() {
        found = devices_of(ffi::GGML_BACKEND_DEVICE_TYPE_IGPU);
        ensure!(!found.is_empty(), "no GPU has a driver");
        ensure!(allows_integrated, "the only GPU is an integrated one, which needs --gpu-layers");
    }
    Ok(Gpus(found))
}

/// Fits the model and its slots to the devices' free memory. The context shrinks first, as far as
/// `least_context`, and then weights stay on the CPU.
pub fn fit(
    Gpus(chosen): Gpus,
    path: &Path,
    config: &EngineConfig,
    layers: Option<i32>,
    least_context: u32,
    projector_bytes: u64,
) -> anyhow::Result<Offload> {
    model::start_engine()?;
    let mut listed = [&chosen[..], &[ptr::null_mut()]].concat();
    let mut weights = model::params(config, true);
    weights.devices = listed.as_mut_ptr();
    weights.n_gpu_layers = layers.unwrap_or(-1);
    // With no length, the engine chooses one.
    let mut slots = context::params(config, config.context_length.unwrap_or(0), true)?;
    let name = CString::new(path.as_os_str().as_bytes())?;

    // Vulkan limits a tensor's size, and the engine aborts on a cache beyond that.
    // SAFETY: zeros are the empty entry that ends such a list.
    let mut as_trained: [ffi::llama_model_kv_override; 2] = unsafe { std::mem::zeroed() };
    // SAFETY: all four outlive the call.
    let addressable = unsafe {
        snapserve_addressable_context(
            name.as_ptr(),
            weights,
            &raw const slots,
            as_trained.as_mut_ptr(),
        )
    };
    ensure!(addressable > 0, "the engine cannot load the model: {}", log::complaints());
    ensure!(
        config.context_length.is_none_or(|length| length <= addressable),
        "the GPU can address only {addressable} tokens in each of {} slots; lower --context-length \
         or --max-running-requests",
        config.slots
    );
    weights.kv_overrides = as_trained.as_ptr();

    // SAFETY: these take no argument.
    let (most_devices, most_moved) =
        unsafe { (ffi::llama_max_devices(), ffi::llama_max_tensor_buft_overrides()) };
    let mut shares = vec![0.0; most_devices];
    let mut moved = vec![END_OF_LIST; most_moved];
    let mut margins = vec![MARGIN as usize; most_devices];
    margins[0] += projector_bytes as usize;
    // SAFETY: the lists have the lengths that the engine asks for, and outlive the call.
    let status = unsafe {
        ffi::llama_rs_fit_params(
            name.as_ptr(),
            &raw mut weights,
            &raw mut slots,
            shares.as_mut_ptr(),
            moved.as_mut_ptr(),
            margins.as_mut_ptr(),
            least_context,
            ptr::null(),
            ffi::GGML_LOG_LEVEL_ERROR,
        )
    };
    // A number of layers that the user has set may eat into the margin.
    let is_set = layers.is_some_and(|layers| layers > 0);
    ensure!(status == 0 || is_set, "the model cannot be fitted to the GPU: {}", log::complaints());
    ensure!(weights.n_gpu_layers != 0, "no layer fits in the GPU's free memory");

    // SAFETY: the devices are live, and the patterns and their buffer types are static.
    unsafe {
        let gpus = chosen.iter().zip(shares).map(|(&device, share)| Gpu {
            name: name_of(device),
            description: text(ffi::ggml_backend_dev_description(device)),
            share,
        });
        let moved = moved.iter().take_while(|entry| !entry.pattern.is_null()).map(|entry| {
            let is_target =
                |&device: &Device| ffi::ggml_backend_dev_buffer_type(device) == entry.buft;
            (text(entry.pattern), chosen.iter().position(is_target))
        });
        Ok(Offload {
            gpus: gpus.collect(),
            layers: weights.n_gpu_layers,
            moved: moved.collect(),
            longest_context: slots.n_ctx / config.slots,
        })
    }
}

const END_OF_LIST: ffi::llama_model_tensor_buft_override =
    ffi::llama_model_tensor_buft_override { pattern: ptr::null(), buft: ptr::null_mut() };

/// Calls `load` with parameters that put the weights where `offload` says.
pub(super) fn place<T>(
    offload: &Offload,
    mut params: ffi::llama_model_params,
    load: impl FnOnce(ffi::llama_model_params) -> T,
) -> anyhow::Result<T> {
    if !offload.gpus.is_empty() {
        load_library()?;
    }
    let find = |Gpu { name, .. }: &Gpu| {
        devices()
            .find(|&it| name_of(it) == *name)
            .with_context(|| format!("the GPU {name} is gone"))
    };
    let mut listed = offload.gpus.iter().map(find).collect::<anyhow::Result<Vec<_>>>()?;
    listed.push(ptr::null_mut());
    let mut shares = Vec::from_iter(offload.gpus.iter().map(|gpu| gpu.share));
    // SAFETY: takes no argument.
    shares.resize(unsafe { ffi::llama_max_devices() }, 0.0);
    let patterns = offload.moved.iter().map(|(pattern, _)| CString::new(pattern.as_str()));
    let patterns = patterns.collect::<Result<Vec<_>, _>>()?;
    let moved = patterns.iter().zip(&offload.moved).map(|(pattern, (_, gpu))| {
        // SAFETY: the devices are live.
        let buft = unsafe {
            match gpu {
                Some(index) => ffi::ggml_backend_dev_buffer_type(listed[*index]),
                None => ffi::ggml_backend_cpu_buffer_type(),
            }
        };
        ffi::llama_model_tensor_buft_override { pattern: pattern.as_ptr(), buft }
    });
    let moved = Vec::from_iter(moved.chain([END_OF_LIST]));
    // An empty list of devices keeps the engine off a GPU whose back end is linked in.
    params.devices = listed.as_mut_ptr();
    params.n_gpu_layers = offload.layers;
    params.tensor_split = shares.as_ptr();
    params.tensor_buft_overrides = moved.as_ptr();
    Ok(load(params))
}

/// Does nothing if a back end with a GPU is there already.
fn load_library() -> anyhow::Result<()> {
    let has_gpu = || {
        let kinds = [ffi::GGML_BACKEND_DEVICE_TYPE_GPU, ffi::GGML_BACKEND_DEVICE_TYPE_IGPU];
        kinds.into_iter().any(|kind| !devices_of(kind).is_empty())
    };
    if has_gpu() || cfg!(any(feature = "cuda", feature = "metal", feature = "vulkan")) {
        return Ok(());
    }
    ensure!(cfg!(feature = "portable"), "this build has no GPU back end, as the packages have");
    let folder = cpu::library_folder()?.join("gpu");
    let mut failures = String::new();
    for library in LIBRARIES.map(|name| folder.join(name)) {
        if library.exists() && !has_gpu() {
            let name = CString::new(library.as_os_str().as_bytes())?;
            // SAFETY: the path outlives the call, and no model is loaded yet.
            if unsafe { ffi::ggml_backend_load(name.as_ptr()) }.is_null() {
                failures += &format!("; {}", log::complaints());
            }
        }
    }
    ensure!(has_gpu(), "no GPU has a driver{failures}");
    Ok(())
}

fn devices() -> impl Iterator<Item = Device> {
    // SAFETY: reads the engine's registry, from which nothing is ever removed.
    unsafe { (0..ffi::ggml_backend_dev_count()).map(|index| ffi::ggml_backend_dev_get(index)) }
}

fn devices_of(kind: ffi::ggml_backend_dev_type) -> Vec<Device> {
    // SAFETY: the devices are live.
    devices().filter(|&device| unsafe { ffi::ggml_backend_dev_type(device) } == kind).collect()
}

fn name_of(device: Device) -> String {
    // SAFETY: the device is live, and owns its terminated name.
    unsafe { text(ffi::ggml_backend_dev_name(device)) }
}

/// # Safety
/// The string is live and terminated.
unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}
