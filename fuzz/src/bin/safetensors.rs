#![no_main]
snapserve_fuzz::target!(SAFETENSORS);
