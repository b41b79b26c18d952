//! Tests through the real binary, worker and engine. One module for each area.

mod agent_clients;
mod agents;
mod commands;
mod config;
mod console;
mod controller;
mod durability;
mod families;
mod fleet;
mod generated_clients;
mod generation;
mod http;
mod launch_agent;
mod layers;
mod models;
mod observability;
mod openai_package;
mod pictures;
mod pod;
mod readme;
mod sglang;
mod snapshots;
mod support;
