//! Leaves out of a JSON value the keys that no review saw.
//!
//! It lies beneath the column's own mask, and hides no class: a value without such a key passes as it is.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::{ArrayRef, AsArray, StringViewArray};
use foldhash::HashMap;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::Mask;
use crate::govern::keys::{Place, SeenKey};
use crate::govern::review::{Classified, Review, Status};
use crate::plan::Expr;
use crate::source::Shape;

/// A scan reads no deeper, so nothing beneath was seen.
const MOST_LEVELS: usize = 128;

/// A place without a rule waits for review.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    /// A scan met it.
    Seen,
    /// It has a class, or leads to a field that has one.
    Listed,
    /// Its class is masked for the reader, which leaves out all beneath it that is not listed.
    Masked,
    /// A steward's class covers all beneath it.
    Decided,
}

/// What becomes of a value that holds an unseen key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Treatment {
    LeaveOut,
    /// The key is left out, and the statement fails before it gives the row.
    Refuse,
    /// The key stays, on its way to a model's table.
    Carry,
}

#[derive(Debug)]
struct Rules {
    by_place: HashMap<Place, Rule>,
    has_left_out: AtomicBool,
}

/// For the values at one place of one column, in one execution.
#[derive(Clone, Debug)]
pub struct Unseen {
    rules: Arc<Rules>,
    place: Place,
    shape: Shape,
    pub treatment: Treatment,
}

impl PartialEq for Unseen {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.rules, &other.rules)
            && (self.place, self.treatment) == (other.place, other.treatment)
    }
}

impl Eq for Unseen {}

impl Hash for Unseen {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.place.hash(state);
    }
}

impl Unseen {
    /// `is_raw` says whether a grant shows the reader a class that has a mask.
    pub fn new(
        review: &Review,
        column: &str,
        seen: impl IntoIterator<Item = SeenKey>,
        is_raw: impl Fn(&str) -> bool,
    ) -> Self {
        let mut by_place: HashMap<_, _> = seen.into_iter().map(|key| (key.place(), Rule::Seen)).collect();
        let mut rows: Vec<&Classified> =
            review.column(column).into_iter().chain(review.fields_of(column)).collect();
        rows.sort_by_key(|row| row.path.len());
        for row in rows {
            if row.status == Status::Pending && !row.path.is_empty() {
                by_place.remove(&Place::of(&row.path));
                continue;
            }
            for length in 0..row.path.len() {
                let rule = by_place.entry(Place::of(&row.path[..length])).or_insert(Rule::Listed);
                if *rule == Rule::Seen {
                    *rule = Rule::Listed;
                }
            }
            let rule = match () {
                _ if row.explicit || row.status == Status::Denied => Rule::Decided,
                _ if row.mask.is_some() && !is_raw(&row.class) => Rule::Masked,
                _ => Rule::Listed,
            };
            by_place.insert(Place::of(&row.path), rule);
        }
        let rules = Arc::new(Rules { by_place, has_left_out: AtomicBool::new(false) });
        Self { rules, place: Place::ROOT, shape: Shape::Any, treatment: Treatment::LeaveOut }
    }

    fn rule(&self, place: Place) -> Option<Rule> {
        self.rules.by_place.get(&place).copied()
    }

    /// Whether nothing beneath the place is this mask's to leave out.
    fn stops_at(&self, place: Place) -> bool {
        matches!(self.rule(place), Some(Rule::Masked | Rule::Decided))
    }

    /// Whether the path names a key that waits for review. Beneath a mask that is any key without a
    /// class, so the answer tells nothing of masked values.
    pub fn hides(&self, path: &[String]) -> bool {
        let (mut place, mut is_masked) = (self.place, false);
        for key in path {
            match self.rule(place) {
                Some(Rule::Decided) => return false,
                rule => is_masked |= rule == Some(Rule::Masked),
            }
            place = place.child(key);
            if self.rule(place).is_none_or(|rule| rule == Rule::Seen && is_masked) {
                return true;
            }
        }
        path.is_empty()
    }

    /// Whether a key was left out since this was last asked.
    pub fn take_left_out(&self) -> bool {
        self.rules.has_left_out.swap(false, Ordering::AcqRel)
    }

    /// The same for a column of this type.
    pub fn shaped(&self, shape: Shape) -> Self {
        Self { shape, ..self.clone() }
    }

    /// The same for what lies under a key. `None` if that key is itself left out.
    pub fn member(&self, key: &str) -> Option<Self> {
        if self.is_needless() {
            return Some(self.clone());
        }
        let place = self.place.child(key);
        self.rule(place).map(|_| Self { place, shape: self.shape.member(key).clone(), ..self.clone() })
    }

    fn is_needless(&self) -> bool {
        self.shape.is_fixed() || self.stops_at(self.place)
    }

    /// `value`, without the unseen keys.
    pub fn over(self, value: Expr) -> Expr {
        if self.is_needless() { value } else { Mask::Unseen(self).over(value) }
    }

    /// Whether the value holds a key that this would leave out. A text that is not JSON holds none.
    pub fn is_in(&self, json: &str) -> bool {
        let check = Check { unseen: self, place: self.place };
        self.treatment != Treatment::Carry
            && json.trim_ascii_start().starts_with(['{', '['])
            && check.deserialize(&mut serde_json::Deserializer::from_str(json)).is_err()
            && serde_json::from_str::<IgnoredAny>(json).is_ok()
            && self.without(json, self.place, MOST_LEVELS).is_none_or(|kept| kept != json)
    }

    pub fn apply(&self, values: &ArrayRef) -> ArrayRef {
        let texts = values.as_string_view();
        let Some(first) = texts.iter().position(|json| json.is_some_and(|json| self.is_in(json))) else {
            return values.clone();
        };
        self.rules.has_left_out.store(true, Ordering::Release);
        let shown = texts.iter().enumerate().map(|(row, json)| match json? {
            json if row >= first && self.is_in(json) => self.without(json, self.place, MOST_LEVELS),
            json => Some(json.into()),
        });
        Arc::new(shown.collect::<StringViewArray>())
    }

    /// The same text if it holds no unseen key. `None` for one that cannot be taken apart.
    fn without<'a>(&self, json: &'a str, place: Place, levels: usize) -> Option<Cow<'a, str>> {
        let (mut kept, mut is_whole) = (Vec::new(), true);
        let mut inner = |value: &'a RawValue, place: Place| {
            let shown = self.without(value.get(), place, levels.checked_sub(1)?)?;
            is_whole &= matches!(shown, Cow::Borrowed(_));
            Some(shown)
        };
        let (open, close, count) = match json.trim_ascii_start().as_bytes().first() {
            Some(b'{') if !self.stops_at(place) => {
                let members: BTreeMap<String, &RawValue> = serde_json::from_str(json).ok()?;
                for (key, value) in members.iter().filter(|(key, _)| self.rule(place.child(key)).is_some()) {
                    let value = inner(value, place.child(key))?;
                    kept.push(format!("{}:{value}", serde_json::Value::from(key.as_str())));
                }
                ('{', '}', members.len())
            }
            Some(b'[') if !self.stops_at(place) => {
                for element in serde_json::from_str::<Vec<&RawValue>>(json).ok()? {
                    kept.push(inner(element, place)?.into_owned());
                }
                ('[', ']', kept.len())
            }
            _ => return Some(json.into()),
        };
        Some(if is_whole && kept.len() == count {
            json.into()
        } else {
            format!("{open}{}{close}", kept.join(",")).into()
        })
    }
}

/// The quick test that most values pass: one reading that allocates nothing, and fails at an unseen key.
#[derive(Clone, Copy)]
struct Check<'a> {
    unseen: &'a Unseen,
    place: Place,
}

impl<'de> DeserializeSeed<'de> for Check<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        if self.unseen.stops_at(self.place) {
            return reader.deserialize_ignored_any(IgnoredAny).map(drop);
        }
        reader.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($visit:ident: $ty:ty),*) => {$(
        fn $visit<E>(self, _: $ty) -> Result<(), E> {
            Ok(())
        }
    )*};
}

impl<'de> Visitor<'de> for Check<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        while elements.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    /// A key with an escape cannot be borrowed, which fails too.
    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some(key) = members.next_key::<&str>()? {
            let place = self.place.child(key);
            self.unseen.rule(place).ok_or_else(|| de::Error::custom("unseen"))?;
            members.next_value_seed(Self { place, ..self })?;
        }
        Ok(())
    }
}
