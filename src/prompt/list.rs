//! Python's lists can change, and minijinja's cannot. A template that appends gets lists that can.

use std::sync::Arc;

use minijinja::value::{Enumerator, Object, ObjectRepr};
use minijinja::{Error, ErrorKind, State, Value};
use parking_lot::Mutex;

pub const CONSTRUCTOR: &str = "snapserve_list";

#[derive(Debug, Default)]
struct List(Mutex<Vec<Value>>);

pub fn new_list() -> Value {
    Value::from_object(List::default())
}

/// Makes each empty list that `source` assigns one that can change, if it ever appends.
pub fn with_changing_lists(source: String) -> String {
    if !source.contains(".append(") {
        return source;
    }
    let call = format!("={CONSTRUCTOR}()");
    source.replace("=[]", &call).replace("= []", &call)
}

impl Object for List {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.lock().get(key.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.0.lock().len())
    }

    fn call_method(
        self: &Arc<Self>,
        _: &mut State<'_, '_>,
        method: &str,
        arguments: &[Value],
    ) -> Result<Value, Error> {
        let mut items = self.0.lock();
        match (method, arguments) {
            ("append", [item]) => {
                items.push(item.clone());
                Ok(().into())
            }
            ("pop", [] | [_]) => {
                let at = arguments.first().map_or(items.len().checked_sub(1), Value::as_usize);
                let item = at.filter(|&at| at < items.len()).map(|at| items.remove(at));
                item.ok_or_else(|| {
                    Error::new(ErrorKind::InvalidOperation, "pop from an empty list")
                })
            }
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }
}
