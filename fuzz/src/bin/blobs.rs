#![no_main]
snapserve_fuzz::target!(BLOBS);
