//! What a review needs to know of a table without reading its rows.

use std::sync::Arc;

use super::Table;
use super::types::Stored;
use crate::error::Result;
use crate::source::Shape;

impl Table {
    pub fn shape(&self, field: usize) -> Shape {
        self.stored[field].as_ref().map_or(Shape::Any, shape)
    }

    /// Whether the server holds the rows itself, and so counts them.
    pub fn is_local(&self) -> bool {
        self.local
    }

    /// Its rows and its bytes as of now, if the server counts them.
    pub async fn present_size(self: Arc<Self>) -> Result<Option<(u64, u64)>> {
        if !self.local {
            return Ok(None);
        }
        let [rows, bytes] = self.size().await?;
        Ok(rows.zip(bytes))
    }
}

fn shape(stored: &Stored) -> Shape {
    match stored {
        Stored::Array(element) => shape(element),
        Stored::Map(pair) => Shape::Map(Arc::new(shape(&pair[1]))),
        Stored::Tuple(elements) => {
            let named = elements.iter().map(|(name, element)| Some((name.clone()?, shape(element))));
            match named.collect() {
                Some(members) => Shape::Struct(Arc::new(members)),
                // Without names it is an array.
                None if elements.iter().all(|(_, element)| shape(element) == Shape::Scalar) => Shape::Scalar,
                None => Shape::Any,
            }
        }
        Stored::Document => Shape::Any,
        _ => Shape::Scalar,
    }
}
