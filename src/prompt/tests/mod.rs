//! The module through its public interface, on small templates that each have one family's habits.

mod constraints;
mod echo;
mod landmarks;
mod rendering;
mod replies;
pub mod support;
pub mod templates;

use serde_json::{Value, json};

use self::support::*;
use super::{Fragment, Template, ToolChoice};
use crate::domain::{Chat, Message, Result};
