//! Fuzz targets for the bytes at rest.

pub mod imports;
pub mod manifests;
pub mod pieces;
