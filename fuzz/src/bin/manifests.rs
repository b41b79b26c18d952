#![no_main]
snapserve_fuzz::target!(MANIFESTS);
