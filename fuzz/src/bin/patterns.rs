#![no_main]
snapserve_fuzz::target!(PATTERNS);
