#![no_main]
snapserve_fuzz::target!(PICTURES);
