//! Which JSON columns a value depends on as a whole, and not only through keys that it names.
//!
//! A key that waits for review is left out of a whole value, so whatever stores such a value loses it.

use std::collections::BTreeSet;

use pgrx::pg_sys::{self, NodeTag, Oid};

use super::{Flow, Form, Value, calls};
use crate::pg::govern::relation;
use crate::pg::tree::Tree;
use crate::pg::types;

/// A table's OID, and the name of one of its columns.
pub type Document = (u32, String);

#[derive(Clone, Default, PartialEq)]
pub struct Wholes {
    /// The value holds their objects, with each key still a key.
    pub kept: BTreeSet<Document>,
    /// It is computed from them in some other way.
    pub opened: BTreeSet<Document>,
}

/// What a node does with the documents among its parts.
enum Effect {
    Keeps,
    /// Its result is the same whichever other keys they have.
    Ignores,
    Opens,
}

/// A model stores JSON as text.
pub fn may_hold_json(ty: Oid) -> bool {
    matches!(types::base(ty), pg_sys::JSONBOID | pg_sys::JSONOID | pg_sys::TEXTOID)
}

impl Wholes {
    pub fn of_all<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        parts.into_iter().fold(Self::default(), |mut all, part| {
            all.kept.extend(part.kept.iter().cloned());
            all.opened.extend(part.opened.iter().cloned());
            all
        })
    }
}

impl Flow {
    /// One for each of its values.
    pub fn wholes(&self) -> Vec<Wholes> {
        self.fold(|_, value, parts: &[&Wholes]| {
            let mut all = Wholes::of_all(parts.iter().copied());
            match value.form {
                Form::Column(entry, number) if number > 0 => {
                    // SAFETY: a catalog lookup.
                    if may_hold_json(unsafe { pg_sys::get_atttype(entry.relid, number) }) {
                        all.kept.insert((entry.relid.to_u32(), relation::column_name(entry.relid, number)));
                    }
                }
                Form::Expression(node) if !all.kept.is_empty() => match self.effect(node, value) {
                    Effect::Keeps => {}
                    Effect::Ignores => all.kept.clear(),
                    Effect::Opens => all.opened.append(&mut all.kept),
                },
                _ => {}
            }
            all
        })
    }

    fn effect(&self, node: Tree, value: &Value) -> Effect {
        if node.tag() == NodeTag::T_NullTest {
            return Effect::Ignores;
        } else if calls::functions(node).is_empty() || calls::weir_argument(node, "masked", 0).is_some() {
            return Effect::Keeps;
        }
        if node.tag() == NodeTag::T_CoerceViaIO {
            let argument = value.parts.first().and_then(|part| self.node(*part));
            let is_json = |node: Tree| may_hold_json(node.sql_type().oid);
            let is_plain = |part: &usize| matches!(self.values[*part].form, Form::Column(..));
            if is_json(node) && argument.map_or(value.parts.iter().all(is_plain), is_json) {
                return Effect::Keeps;
            }
        }
        let is_given = |part: &usize| {
            self.node(*part).is_some_and(|key| !key.any(&mut |node, _| node.tag() == NodeTag::T_Var))
        };
        let names_keys = value.parts.iter().skip(1).all(is_given);
        let function = calls::built_in_name(node).unwrap_or_default();
        match function.strip_prefix("jsonb_").or(function.strip_prefix("json_")).unwrap_or(&function) {
            "object_field" | "array_element" | "extract_path" if names_keys => Effect::Keeps,
            "object_field_text" | "array_element_text" | "extract_path_text" if names_keys => Effect::Ignores,
            "exists" | "exists_any" | "exists_all" | "contains" if names_keys => Effect::Ignores,
            "typeof" | "array_length" | "count" => Effect::Ignores,
            // A cast of a scalar.
            "bool" | "int2" | "int4" | "int8" | "numeric" | "float4" | "float8" => Effect::Ignores,
            "concat" if function != "concat" => Effect::Keeps,
            "delete" | "delete_path" | "set" | "insert" | "strip_nulls" | "array_elements" => Effect::Keeps,
            "any_value" | "first_value" | "last_value" => Effect::Keeps,
            _ => Effect::Opens,
        }
    }
}
