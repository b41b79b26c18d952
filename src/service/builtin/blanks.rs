//! Buffers for the next checkpoints, whose pages are there already. In a virtual machine, fresh pages
//! can cost ten times the copy into them, so they are fetched after a reply and not before one.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::layout::Footprint;
use crate::sys::{gather, gently, touched};

pub struct Blanks {
    bytes: usize,
    most: usize,
    stock: Mutex<Stock>,
    refilling: Mutex<()>,
}

#[derive(Default)]
struct Stock {
    ready: Vec<Vec<u8>>,
    /// How many more the latest jobs would have needed.
    wanted: usize,
}

impl Blanks {
    pub fn new(footprint: &Footprint) -> Arc<Self> {
        let (stock, refilling) = Default::default();
        let bytes = footprint.recurrent as usize;
        Arc::new(Self { bytes, most: footprint.blanks() as usize, stock, refilling })
    }

    pub fn copy(&self, checkpoint: &[u8]) -> Vec<u8> {
        let mut stock = self.stock.lock();
        let blank = stock.ready.pop();
        stock.wanted = (stock.wanted + 1).min(self.most - stock.ready.len());
        drop(stock);
        let Some(mut blank) = blank else { return gather([checkpoint].into_iter()) };
        blank.copy_from_slice(checkpoint);
        blank
    }

    /// Replaces those that were used. It does not wait for that.
    pub fn refill(self: &Arc<Self>) {
        if self.stock.lock().wanted == 0 {
            return;
        }
        let blanks = self.clone();
        tokio::task::spawn_blocking(move || {
            let Some(_alone) = blanks.refilling.try_lock() else { return };
            while blanks.stock.lock().wanted > 0 {
                let blank = gently(|| touched(blanks.bytes));
                let mut stock = blanks.stock.lock();
                if stock.wanted > 0 {
                    stock.wanted -= 1;
                    stock.ready.push(blank);
                }
            }
        });
    }

    pub fn clear(&self) {
        *self.stock.lock() = Stock::default();
    }
}
