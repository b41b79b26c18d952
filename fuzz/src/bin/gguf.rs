#![no_main]
snapserve_fuzz::target!(GGUF);
