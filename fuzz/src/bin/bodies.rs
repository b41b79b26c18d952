#![no_main]
snapserve_fuzz::target!(BODIES);
