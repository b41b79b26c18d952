#![no_main]
snapserve_fuzz::target!(TOOL_CALLS);
