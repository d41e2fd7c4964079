//! Ordinary tables: their sample, and the functions that their generated view and policies call.

use std::cell::RefCell;
use std::collections::HashMap;

use arrow::array::{Array, ArrayRef, AsArray, StringViewArray};
use pgrx::pg_sys::{self, Datum, Oid};
use pgrx::spi::Spi;
use pgrx::{FromDatum, PgMemoryContexts, pg_extern, pg_guard};

use super::reader::Reader;
use super::relation::{self, Attribute};
use super::store::{self, Store};
use super::{Read, announce, audit, in_run, refused};
use crate::error::{Error, Result, SqlState};
use crate::govern::detect::SAMPLE_ROWS;
use crate::govern::mask::{Key, Mask};
use crate::govern::policy::Decision;
use crate::govern::scope;
use crate::pg::datum::{self, Datums};
use crate::pg::report::{OrRaise, raise};
use crate::pg::sql::{self, Snapshot};
use crate::pg::{tree, types};
use crate::plan::Type;
use crate::source::Field;

/// About how many pages a sample draws on.
const SAMPLE_PAGES: f64 = 400.0;
/// Longer texts are sampled by their start, and longer JSON values not at all.
const LONGEST_SAMPLED: usize = 65_536;

thread_local! {
    /// For each table, the role of the latest audit record, and the columns that it calls raw.
    static AUDITED: RefCell<HashMap<Oid, (u32, Vec<String>)>> = RefCell::default();
}

/// The engine's type for a column. A type that only Postgres understands goes by its text, if it
/// is JSON, an address or a kind of string.
pub(super) fn type_of(oid: Oid) -> Type {
    // SAFETY: a catalog lookup.
    let category = || unsafe { pg_sys::TypeCategory(oid) } as u8;
    match (types::base(oid), types::of_value(oid)) {
        (pg_sys::JSONBOID | pg_sys::JSONOID, _) => Type::Json,
        (pg_sys::INETOID | pg_sys::CIDROID, _) => Type::Inet,
        (_, Type::Opaque(_)) if category() == pg_sys::TYPCATEGORY_STRING => Type::Text,
        (_, ty) => ty,
    }
}

/// A column, as the scanner sees a source's. Its identity is its name, and arrays, enums and
/// composites are sampled as text.
pub fn field(column: &Attribute) -> Field {
    let ty = match type_of(column.type_oid) {
        Type::Opaque(_) => Type::Text,
        ty => ty,
    };
    let name = column.name.clone();
    Field { identity: name.clone(), name, remote_type: String::new(), ty: Some(ty), comment: None }
}

/// Raw values of each column, from pages all over the table.
pub fn sample(table: Oid, columns: &[Attribute]) -> Result<Vec<ArrayRef>> {
    const PAGES: &str = "SELECT sum(pg_relation_size(relid)) / current_setting('block_size')::int \
                         FROM (SELECT relid FROM pg_partition_tree($1::oid) UNION SELECT $1::oid::regclass) AS parts";
    let size = sql::read(Snapshot::Fresh, PAGES, &[&table.to_u32().to_string()])?;
    let pages = size.first().and_then(|row| row.get(0)?.parse::<f64>().ok()).unwrap_or(0.0);
    let value = |column: &Attribute| {
        let name = sql::identifier(&column.name);
        let text = format!("CASE WHEN {name} IS NOT NULL THEN format('%s', {name}) END");
        match type_of(column.type_oid) {
            Type::Json => {
                (format!("CASE WHEN length({text}) <= {LONGEST_SAMPLED} THEN {text} END"), pg_sys::TEXTOID)
            }
            Type::Text | Type::Inet | Type::Opaque(_) => {
                (format!("left({text}, {LONGEST_SAMPLED})"), pg_sys::TEXTOID)
            }
            Type::Bytea => (format!("substr({name}, 1, {LONGEST_SAMPLED})"), pg_sys::BYTEAOID),
            _ => (name, column.type_oid),
        }
    };
    let (values, oids): (Vec<_>, Vec<_>) = columns.iter().map(value).unzip();
    let statement = sql::c_string(&format!(
        "SELECT {} FROM (SELECT * FROM {} TABLESAMPLE SYSTEM ({}) REPEATABLE (0) ORDER BY hashtid(ctid) LIMIT {SAMPLE_ROWS}) AS t",
        values.join(", "),
        relation::label(table),
        100.0 * SAMPLE_PAGES / pages.max(SAMPLE_PAGES),
    ))?;
    let read = |(index, oid): (usize, &Oid)| {
        let mut reader = datum::Reader::new(*oid);
        // SAFETY: SPI holds the result of the statement, whose columns have these types.
        unsafe {
            let result = &*pg_sys::SPI_tuptable;
            for row in 0..result.numvals as usize {
                let mut null = false;
                let datum =
                    pg_sys::SPI_getbinval(*result.vals.add(row), result.tupdesc, index as i32 + 1, &mut null);
                reader.push((!null).then_some(datum));
            }
        }
        reader.finish()
    };
    sql::as_owner(table, || {
        Spi::connect(|_| {
            // SAFETY: SPI is connected.
            Spi::check_status(unsafe { pg_sys::SPI_execute(statement.as_ptr(), true, 0) })
                .map_err(Error::internal)?;
            oids.iter().enumerate().map(read).collect()
        })
    })?
}

/// Asks about an approved table on behalf of the current user, and audits a refusal.
fn ask<T>(table: Oid, question: impl FnOnce(&Store, &Decision) -> Result<T>) -> T {
    let store = Store::open();
    let answer = Reader::current().before(&store, table).and_then(|decision| {
        if relation::is_foreign(table) {
            return Err(Error::new(
                SqlState::WRONG_OBJECT_TYPE,
                format!("{} has no masking view", decision.subject.name()),
            ));
        }
        decision.require_approval()?;
        question(&store, &decision)
    });
    answer.inspect_err(|error| refused(table, error)).or_raise()
}

/// Refuses a role that may see no rows.
fn hides_rows(store: &Store, decision: &Decision) -> Result<bool> {
    let scopes = decision.scopes(|class| store.row_holders(class))?;
    let policies = decision.row_policies(relation::some_role_names)?;
    Ok(!scopes.is_empty() || !policies.is_empty() && policies.iter().all(|policy| policy.condition != "true"))
}

/// Runs before a masking view's first row. It cannot tell which columns the query uses, so it
/// reports all that are open.
#[pg_extern]
fn admit(table: Oid) -> bool {
    ask(table, |store, decision| {
        in_run::require_all_rows(decision)?;
        let hides_rows = hides_rows(store, decision)?;
        let access = |name| Some((name, decision.access(name, &mut || store.key()).ok()?));
        let open: Vec<_> = decision.review.columns().filter_map(|row| access(row.column.as_str())).collect();
        let columns = open.iter().map(|(name, access)| (*name, access)).collect();
        announce(&[Read { subject: &decision.subject, snapshot: None, columns, hides_rows }], Vec::new())?;
        let raw =
            open.iter().filter(|(_, access)| !access.raw.is_empty()).map(|(name, _)| (*name).to_owned());
        AUDITED.with_borrow_mut(|audited| audited.insert(table, (decision.subject.role_oid, raw.collect())));
        Ok(true)
    })
}

/// The values of a row-scoping column that the current user may see, as text. NULL stands for all.
#[pg_extern]
fn granted_values(table: Oid, column: &str) -> Option<Vec<String>> {
    ask(table, |store, decision| {
        let attribute = relation::attributes(table).into_iter().find(|attribute| attribute.name == column);
        let (Some(attribute), true) = (attribute, decision.approved(column)?.scopes_rows) else {
            return Err(Error::new(
                SqlState::INVALID_PARAMETER_VALUE,
                format!("column \"{column}\" does not scope rows"),
            ));
        };
        let scopes = decision.scopes(|class| store.row_holders(class))?;
        let Some(scope) = scopes.iter().find(|scope| scope.column == column) else { return Ok(None) };
        let ty = match type_of(attribute.type_oid) {
            ty @ (Type::Int2 | Type::Int4 | Type::Int8 | Type::Uuid | Type::Bool) => ty,
            _ => Type::Text,
        };
        let values: Vec<_> =
            scope.values.iter().filter_map(|text| Some(scope::parse(text, &ty)?.1)).collect();
        if values.is_empty() {
            return Err(decision.subject.no_row_grant(column, &scope.class, &[]));
        }
        Ok(Some(values))
    })
}

#[pg_extern]
fn policy_applies(table: Oid, name: &str) -> bool {
    ask(table, |_, decision| {
        Ok(decision.row_policies(relation::some_role_names)?.iter().any(|policy| policy.name == name))
    })
}

/// One column's mask, for one execution.
struct Masker {
    mask: Mask,
    ty: Type,
    oid: Oid,
    reader: datum::Reader,
    datums: Datums,
}

impl Masker {
    /// `None` where the current user sees raw values.
    fn new(table: Oid, column: &str, oid: Oid, key: Option<&[u8]>) -> Option<Self> {
        ask(table, |store, decision| {
            let access =
                decision.access(column, &mut || key.and_then(Key::new).ok_or_else(store::missing_key))?;
            in_run::require_raw(&decision.subject, column, &access)?;
            // A reveal or a change of role may have come since the view was admitted.
            let covers = |(role, raw): &(u32, Vec<String>)| {
                *role == decision.subject.role_oid && raw.iter().any(|name| name == column)
            };
            if !access.raw.is_empty()
                && !AUDITED.with_borrow(|audited| audited.get(&table).is_some_and(covers))
            {
                let (columns, hides_rows) = (vec![(column, &access)], hides_rows(store, decision)?);
                audit::reads(
                    &[Read { subject: &decision.subject, snapshot: None, columns, hides_rows }],
                    Vec::new(),
                )?;
            }
            let Some(mask) = access.mask else { return Ok(None) };
            let (reader, datums) = (datum::Reader::new(oid), Datums::new(&types::of_value(oid), oid)?);
            Ok(Some(Self { mask, ty: type_of(oid), oid: types::base(oid), reader, datums }))
        })
    }

    /// # Safety
    /// The datum must be of the masker's type. The result is in the current memory context.
    unsafe fn mask(&mut self, value: Option<Datum>) -> Result<Option<Datum>> {
        let value = value.filter(|_| self.mask.constant(&self.ty).is_none());
        if !matches!(self.ty, Type::Text | Type::Json | Type::Inet) {
            // SAFETY: the caller's promise.
            unsafe { self.reader.push(value) };
            self.datums.fill(&self.mask.apply(&self.reader.finish()?, &self.ty)?)?;
            let copy = |datum| tree::SqlType::plain(self.oid).constant(Some(datum)).get::<pg_sys::Const>();
            return Ok(self.datums.get(0).and_then(copy).map(|constant| constant.constvalue));
        }
        let (mut function, mut parameter, mut varlena) = (Oid::INVALID, Oid::INVALID, false);
        // SAFETY: the type's own output and input functions.
        unsafe {
            pg_sys::getTypeOutputInfo(self.oid, &mut function, &mut varlena);
            let text = value.map(|datum| tree::text(pg_sys::OidOutputFunctionCall(function, datum)));
            let padding: &[char] = if self.oid == pg_sys::BPCHAROID { &[' '] } else { &[] };
            let raw = StringViewArray::from(vec![text.as_deref().map(|text| text.trim_end_matches(padding))]);
            let masked = self.mask.apply(&(std::sync::Arc::new(raw) as ArrayRef), &self.ty)?;
            pg_sys::getTypeInputInfo(self.oid, &mut function, &mut parameter);
            let text = masked.is_valid(0).then(|| tree::c_string(masked.as_string_view().value(0)));
            Ok(text.map(|text| pg_sys::OidInputFunctionCall(function, text, parameter, -1)))
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn pg_finfo_masked() -> &'static pg_sys::Pg_finfo_record {
    &pg_sys::Pg_finfo_record { api_version: 1 }
}

/// `weir.masked(value, table, column, key)`. The first call of an execution decides for all rows.
#[unsafe(no_mangle)]
#[pg_guard]
unsafe extern "C-unwind" fn masked(call: pg_sys::FunctionCallInfo) -> Datum {
    // SAFETY: the arguments have the types that the SQL declaration gives them. `fn_extra` is null
    // or the masker, which is dropped with the context that holds the call's state.
    unsafe {
        let (info, argument) = ((*call).flinfo, |number| pgrx::pg_getarg_datum(call, number));
        if (*info).fn_extra.is_null() {
            let table = argument(1).and_then(|datum| Oid::from_datum(datum, false));
            let column = argument(2).and_then(|datum| String::from_datum(datum, false));
            let key = argument(3).and_then(|datum| <&[u8]>::from_datum(datum, false));
            let (Some(table), Some(column)) = (table, column) else {
                raise(Error::new(
                    SqlState::INVALID_PARAMETER_VALUE,
                    "weir.masked needs a table and a column",
                ));
            };
            let masker = Masker::new(table, &column, pg_sys::get_fn_expr_argtype(info, 0), key);
            (*info).fn_extra = PgMemoryContexts::For((*info).fn_mcxt).leak_and_drop_on_delete(masker).cast();
        }
        let result = match &mut *(*info).fn_extra.cast::<Option<Masker>>() {
            Some(masker) => masker.mask(argument(0)).or_raise(),
            None => argument(0),
        };
        result.unwrap_or_else(|| pgrx::pg_return_null(call))
    }
}
