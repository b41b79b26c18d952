//! Fuzz targets for what crosses the process boundary.

pub mod blobs;
pub mod frames;
