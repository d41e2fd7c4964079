//! Applies a review to one reader. Whatever was not approved is refused.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::mask::{Fields, Key, Listed, Mask, MaskKind};
use super::refusal::Subject;
use super::review::{Classified, Origin, Review, RowPolicy, Status};
use super::stored::{Storage, StoredMask};
use crate::error::Result;
use crate::plan::{ColumnId, Expr, Type};

/// What a role holds at this moment, with everything it inherits.
#[derive(Debug, Default)]
pub struct Grants {
    pub roles: BTreeSet<u32>,
    /// By class.
    pub rows: BTreeMap<String, GrantedRows>,
    /// The classes that it sees unmasked without asking.
    pub automatic: BTreeSet<String>,
    /// The classes that it sees unmasked after `weir.reveal`.
    pub revealable: BTreeSet<String>,
    /// The reason for the reveal that is in force.
    pub reveal: Option<String>,
}

impl Grants {
    fn unmasks(&self, class: &str) -> bool {
        self.automatic.contains(class) || self.reveal.is_some() && self.revealable.contains(class)
    }
}

#[derive(Clone, Debug)]
pub enum GrantedRows {
    All,
    Values(BTreeSet<String>),
}

/// What one role may see of some columns of one foreign table, in one execution.
#[derive(Debug)]
pub struct Policy {
    pub subject: Subject,
    /// The source's table that was approved.
    pub identity: Option<String>,
    pub columns: Vec<(Declared, Access)>,
    pub scopes: Vec<Scope>,
    pub filter: Option<RowFilter>,
}

/// A column as its foreign table declares it.
#[derive(Clone, Debug)]
pub struct Declared {
    pub name: String,
    pub remote_name: String,
    /// `None` for a type that no source's column has.
    pub ty: Option<Type>,
}

/// How a reader sees one approved column.
#[derive(Clone, Debug)]
pub struct Access {
    pub origin: Option<Origin>,
    pub mask: Option<Mask>,
    /// The mask that the column's values were under when a model stored them, whatever `mask` is.
    /// `Hash` only if they are copies of hashes, and so join with other values under the hash.
    pub stored: Option<MaskKind>,
    pub storage: Storage,
    /// The classes that `mask` hides.
    pub masked: BTreeSet<String>,
    /// The classes that a grant shows although they have a mask.
    pub raw: BTreeSet<String>,
    /// The reason for the reveal that some of `raw` depends on.
    pub reveal: Option<String>,
}

/// A column that must hold one of the reader's granted values.
#[derive(Debug)]
pub struct Scope {
    pub column: String,
    pub class: String,
    pub origin: Option<Origin>,
    pub values: BTreeSet<String>,
}

/// The reader's row policies as one condition on raw values.
#[derive(Debug)]
pub struct RowFilter {
    pub condition: Expr,
    pub columns: Vec<(ColumnId, Declared, Option<Origin>)>,
}

/// One reader before one table.
pub struct Decision {
    pub subject: Subject,
    pub review: Review,
    /// The record of the source's table, if a model writes it.
    pub stored: Vec<StoredMask>,
    pub grants: Grants,
}

impl Decision {
    pub fn require_approval(&self) -> Result<()> {
        match self.review.status {
            Status::Approved => Ok(()),
            status => Err(self.subject.closed_table(status, &self.review.columns().collect::<Vec<_>>())),
        }
    }

    pub fn approved(&self, column: &str) -> Result<&Classified> {
        match self.review.column(column) {
            Some(row) if row.status == Status::Approved => Ok(row),
            other => Err(self.subject.closed_column(column, other)),
        }
    }

    /// `key` is called only for a column that is hashed.
    pub fn access(&self, column: &str, key: &mut dyn FnMut() -> Result<Key>) -> Result<Access> {
        let whole = self.approved(column)?;
        let record =
            whole.origin.as_ref().and_then(|origin| self.stored.iter().find(|row| row.is_about(origin)));
        let holds_hashes = record.is_some_and(StoredMask::holds_hashes);
        let key = &mut || key().map(|key| if holds_hashes { key.for_hashes() } else { key });
        let (mut masked, mut raw) = (BTreeSet::new(), BTreeSet::new());
        let mut mask_of = |row: &Classified| {
            let kind = if row.status == Status::Approved { row.mask } else { Some(MaskKind::Null) };
            let Some(kind) = kind else { return Ok(None) };
            if row.status == Status::Approved && self.grants.unmasks(&row.class) {
                raw.insert(row.class.clone());
                return Ok(None);
            }
            masked.insert(row.class.clone());
            kind.keyed(key).map(Some)
        };
        let mut mask = mask_of(whole)?;
        let mut fields = Vec::new();
        for field in self.review.fields_of(column) {
            fields.push(Listed { path: &field.path, mask: mask_of(field)?, explicit: field.explicit });
        }
        if !fields.is_empty() && !masked.is_empty() {
            mask = Some(Mask::Fields(Arc::new(Fields::new(mask, fields))));
        }
        let reveal = self.grants.reveal.clone().filter(|_| !raw.is_subset(&self.grants.automatic));
        Ok(Access {
            origin: whole.origin.clone(),
            mask,
            stored: record.and_then(StoredMask::kind),
            storage: record.map(StoredMask::storage).unwrap_or_default(),
            masked,
            raw,
            reveal,
        })
    }

    /// The columns that limit the reader's rows. `holders` names the roles that hold rows of a class.
    pub fn scopes(&self, holders: impl Fn(&str) -> Vec<String>) -> Result<Vec<Scope>> {
        let mut scopes = Vec::new();
        for row in self.review.columns().filter(|row| row.scopes_rows) {
            let Classified { column, class, origin, .. } = self.approved(&row.column)?.clone();
            match self.grants.rows.get(&class) {
                Some(GrantedRows::All) => {}
                Some(GrantedRows::Values(values)) => {
                    scopes.push(Scope { column, class, origin, values: values.clone() });
                }
                None => return Err(self.subject.no_row_grant(&column, &class, &holders(&class))),
            }
        }
        Ok(scopes)
    }

    /// The policies of which a row must pass one. Empty only if the table has none.
    pub fn row_policies(&self, role_names: impl Fn(Vec<u32>) -> Vec<String>) -> Result<Vec<&RowPolicy>> {
        let all = &self.review.row_policies;
        let mut own: Vec<_> = all.iter().filter(|policy| self.grants.roles.contains(&policy.role)).collect();
        if own.is_empty() && (self.review.has_row_policies || !all.is_empty()) {
            return Err(self
                .subject
                .no_row_policy(&role_names(all.iter().map(|policy| policy.role).collect())));
        }
        if own.iter().any(|policy| policy.condition == "true") {
            own.retain(|policy| policy.lacks.is_none());
        }
        match own.iter().find_map(|policy| Some((&policy.name, policy.lacks.as_ref()?))) {
            Some((name, column)) => Err(self.subject.policy_lacks_column(name, column)),
            None => Ok(own),
        }
    }
}

impl Policy {
    pub fn hides_rows(&self) -> bool {
        !self.scopes.is_empty() || self.filter.is_some()
    }
}
