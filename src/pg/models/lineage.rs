//! Follows each column of a query, whose views are expanded, back to the columns of tables.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::c_void;

use pgrx::pg_sys::{self, NodeTag, Oid, Query, RTEKind, RangeTblEntry};
use serde::Serialize;

use crate::pg::govern::relation;
use crate::pg::tree::{self, Tree};
use crate::pg::{catalog, query, types};
use crate::plan::Type;

/// From the closest tie to the loosest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Copied,
    Derived,
    /// Only how many values there are reaches the result.
    Counted,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Source {
    pub relation: u32,
    pub name: String,
    pub kind: Kind,
    /// It is read through a foreign table or a masking view.
    #[serde(skip)]
    pub is_governed: bool,
}

/// What is known of a value.
#[derive(Clone, Default)]
pub struct Trace {
    pub sources: BTreeSet<Source>,
    /// Its row stands for several of a table's, or depends on which others there are.
    pub spans_rows: bool,
    /// It calls a function that may answer differently the next time.
    pub varies: bool,
    /// It may come from rows though it names no column, as `count(*)` and a function's result do.
    pub may_read_rows: bool,
    pub is_one: bool,
    /// For a number, the most decimal places that it can have.
    pub scale: Option<i32>,
}

impl Trace {
    fn of_all(parts: impl IntoIterator<Item = Self>) -> Self {
        let unite = |mut all: Self, part: Self| {
            all.sources.extend(part.sources);
            all.spans_rows |= part.spans_rows;
            all.varies |= part.varies;
            all.may_read_rows |= part.may_read_rows;
            all.is_one &= part.is_one;
            all.scale = all.scale.zip(part.scale).map(|(a, b)| a.max(b));
            all
        };
        parts.into_iter().reduce(unite).unwrap_or_default()
    }

    fn loosened(self, kind: Kind) -> Self {
        let loosen = |source: Source| Source { kind: source.kind.max(kind), ..source };
        Self { sources: self.sources.into_iter().map(loosen).collect(), is_one: false, scale: None, ..self }
    }
}

/// The queries around an expression, the innermost last.
type Levels<'a> = &'a [&'static Query];

#[derive(Default)]
pub struct Tracer {
    outputs: HashMap<(*const Query, i16), Trace>,
    entered: HashSet<*const Query>,
    /// Every column that decides the result, be it only in a condition.
    pub read: BTreeSet<Source>,
}

impl Tracer {
    /// Output `number` of a query that stands within `around`.
    pub fn output(&mut self, around: Levels<'_>, block: &'static Query, number: i16) -> Trace {
        let key = (std::ptr::from_ref(block), number);
        if let Some(known) = self.outputs.get(&key) {
            return known.clone();
        }
        let levels = &[around, &[block]].concat();
        self.enter(levels);
        let mut trace = if block.setOperations.is_null() {
            let target = query::targets(block).into_iter().find(|target| target.resno == number);
            target.map(|target| self.value(levels, query::value(target))).unwrap_or_default()
        } else {
            let arms = tree::items::<RangeTblEntry>(block.rtable);
            let arms = arms.iter().filter_map(|arm| tree::get::<Query, _>(arm.subquery));
            Trace::of_all(arms.map(|arm| self.output(levels, arm, number)).collect::<Vec<_>>())
        };
        trace.spans_rows |= query::is_grouped(block)
            || block.hasWindowFuncs
            || block.hasDistinctOn
            || !block.limitCount.is_null()
            || !block.limitOffset.is_null()
            || compares_rows(block);
        self.outputs.insert(key, trace.clone());
        trace
    }

    fn row(&mut self, around: Levels<'_>, block: &'static Query) -> Trace {
        let outputs = query::outputs(block).into_iter();
        Trace::of_all(outputs.map(|target| self.output(around, block, target.resno)).collect::<Vec<_>>())
    }

    /// Reads what decides which rows the innermost query has.
    fn enter(&mut self, levels: Levels<'_>) {
        let Some((&block, around)) = levels.split_last() else { return };
        if !self.entered.insert(block) {
            return;
        }
        // SAFETY: reads a live expression.
        let multiplies =
            |target: &pg_sys::TargetEntry| unsafe { pg_sys::expression_returns_set(target.expr.cast()) };
        let keys = query::targets(block)
            .into_iter()
            .filter(|target| target.ressortgroupref != 0 || multiplies(target));
        let clauses = [block.jointree.cast(), block.havingQual, block.limitCount, block.limitOffset];
        for part in keys.map(|key| query::value(key)).chain(clauses.into_iter().filter_map(Tree::at)) {
            self.value(levels, part);
        }
        if compares_rows(block) {
            self.row(around, block);
        }
        let ctes =
            tree::items::<pg_sys::CommonTableExpr>(block.cteList).into_iter().map(|cte| cte.ctequery.cast());
        let entries = tree::items::<RangeTblEntry>(block.rtable);
        for inner in
            entries.iter().map(|entry| entry.subquery).chain(ctes).filter_map(tree::get::<Query, Query>)
        {
            self.enter(&[levels, &[inner]].concat());
        }
        for entry in entries {
            self.computed(levels, entry);
        }
    }

    /// The rows of a function or a VALUES list.
    fn computed(&mut self, levels: Levels<'_>, entry: &RangeTblEntry) -> Trace {
        let parts = [Tree::at(entry.functions), Tree::at(entry.values_lists), Tree::at(entry.tablefunc)];
        Trace::of_all(parts.into_iter().flatten().map(|part| self.value(levels, part)).collect::<Vec<_>>())
    }

    fn column(&mut self, levels: Levels<'_>, var: &pg_sys::Var) -> Option<Trace> {
        let levels = levels.get(..levels.len().checked_sub(var.varlevelsup as usize)?)?;
        let block = *levels.last()?;
        let (entry, number) = (query::entry(block, var.varno as usize)?, var.varattno);
        let mut of_query = |around, inner| match number {
            0 => self.row(around, inner).loosened(Kind::Derived),
            _ => self.output(around, inner, number),
        };
        let members = match entry.rtekind {
            RTEKind::RTE_RELATION => return Some(self.stored(entry.relid, number)),
            RTEKind::RTE_SUBQUERY => return Some(of_query(levels, tree::get(entry.subquery)?)),
            RTEKind::RTE_CTE if entry.self_reference => return None,
            RTEKind::RTE_CTE => {
                let around = levels.get(..levels.len().checked_sub(entry.ctelevelsup as usize)?)?;
                let ctes = tree::items::<pg_sys::CommonTableExpr>(around.last()?.cteList);
                let cte =
                    ctes.into_iter().find(|cte| tree::text(cte.ctename) == tree::text(entry.ctename))?;
                let inner = tree::get(cte.ctequery)?;
                // Each round of a recursion can move any column's values into any other.
                return Some(match cte.cterecursive {
                    true => self.row(around, inner).loosened(Kind::Derived),
                    false => of_query(around, inner),
                });
            }
            RTEKind::RTE_JOIN => entry.joinaliasvars,
            _ => match query::group_entry(block).filter(|(index, _)| *index == var.varno as usize) {
                Some((_, keys)) => *keys,
                None => return Some(self.computed(levels, entry)),
            },
        };
        let member = if number == 0 { Tree::at(members) } else { tree::nth(members, number as usize - 1) };
        Some(self.value(levels, member?))
    }

    fn stored(&mut self, table: Oid, number: i16) -> Trace {
        let (kind, is_governed) =
            (if number == 0 { Kind::Derived } else { Kind::Copied }, relation::is_foreign(table));
        let columns =
            relation::attributes(table).into_iter().filter(|column| [0, column.number].contains(&number));
        let sources =
            columns.map(|column| Source { relation: table.to_u32(), name: column.name, kind, is_governed });
        let trace = Trace { sources: sources.collect(), ..Trace::default() };
        self.read.extend(trace.sources.iter().cloned());
        trace
    }

    fn value(&mut self, levels: Levels<'_>, node: Tree) -> Trace {
        // SAFETY: raises an error if the stack is nearly full.
        unsafe { pg_sys::check_stack_depth() };
        let mut trace = self.composed(levels, node);
        trace.varies |= varies(node);
        trace.may_read_rows |= may_read_rows(node);
        if is_expression(node) {
            let ty = node.sql_type();
            trace.scale = match types::declared(types::base(ty.oid), ty.typmod) {
                Some(Type::Int2 | Type::Int4 | Type::Int8) => Some(0),
                Some(Type::Decimal { scale, .. }) => Some(scale.into()),
                Some(Type::Numeric) => trace.scale,
                _ => None,
            };
        }
        trace
    }

    fn each(&mut self, levels: Levels<'_>, nodes: impl IntoIterator<Item = Tree>) -> Vec<Trace> {
        nodes.into_iter().map(|node| self.value(levels, node)).collect()
    }

    fn composed(&mut self, levels: Levels<'_>, node: Tree) -> Trace {
        if let Some(var) = node.get::<pg_sys::Var>() {
            return self.column(levels, var).unwrap_or_default();
        } else if let Some(constant) = node.get::<pg_sys::Const>() {
            let text = number_text(constant);
            let scale =
                text.as_ref().map(|text| text.split_once('.').map_or(0, |(_, places)| places.len() as i32));
            return Trace { is_one: text.as_deref() == Some("1"), scale, ..Trace::default() };
        } else if let Some(target) = node.get::<pg_sys::TargetEntry>() {
            return self.value(levels, query::value(target));
        } else if let Some(link) = node.get::<pg_sys::SubLink>() {
            return self.subquery(levels, link).unwrap_or_default();
        } else if let Some(argument) = weir_argument(node, "masked", 0) {
            let mut trace = self.value(levels, argument);
            trace.sources =
                trace.sources.into_iter().map(|source| Source { is_governed: true, ..source }).collect();
            self.read.extend(trace.sources.iter().cloned());
            return trace;
        }
        let children = children(node);
        let parts = self.each(levels, children.iter().copied());
        if keeps_value(node, &children) {
            return Trace::of_all(parts);
        }
        let name = functions(node)
            .first()
            .filter(|function| is_built_in(**function))
            .map(|f| catalog::function_name(*f));
        let scale = match node.get::<pg_sys::CaseExpr>() {
            Some(case) => {
                let arms = tree::items::<pg_sys::CaseWhen>(case.args).into_iter().map(|arm| arm.result);
                let results = arms.chain([case.defresult]).filter_map(Tree::at);
                let scale_of = |result: Tree| {
                    parts[children.iter().position(|child| child.ptr::<u8>() == result.ptr())?].scale
                };
                results.map(scale_of).try_fold(0, |most, scale| Some(scale?.max(most)))
            }
            None => scale(node, name.as_deref(), &children, &parts),
        };
        let kind = if name.as_deref() == Some("count") { Kind::Counted } else { Kind::Derived };
        Trace { scale, ..Trace::of_all(parts).loosened(kind) }
    }

    fn subquery(&mut self, levels: Levels<'_>, link: &pg_sys::SubLink) -> Option<Trace> {
        let inner = tree::get::<Query, _>(link.subselect)?;
        self.enter(&[levels, &[inner]].concat());
        let result = match link.subLinkType {
            pg_sys::SubLinkType::EXISTS_SUBLINK => Trace::default(),
            _ => self.row(levels, inner),
        };
        let trace = Trace { spans_rows: false, is_one: false, ..result };
        Some(match link.subLinkType {
            pg_sys::SubLinkType::EXPR_SUBLINK => trace,
            _ => Trace::of_all(self.each(levels, Tree::at(link.testexpr)).into_iter().chain([trace]))
                .loosened(Kind::Derived),
        })
    }
}

/// Whether the block has a set operation other than UNION ALL.
fn compares_rows(block: &Query) -> bool {
    let compares =
        |step: &mut pg_sys::SetOperationStmt| !step.all || step.op != pg_sys::SetOperation::SETOP_UNION;
    Tree::at(block.setOperations)
        .is_some_and(|steps| steps.any(&mut |node, _| node.get().is_some_and(compares)))
}

/// The nodes directly beneath, with each list's members in its place.
fn children(node: Tree) -> Vec<Tree> {
    let mut found = Vec::new();
    node.any_child(&mut |child| {
        match child.tag() {
            NodeTag::T_List => found.extend(children(child)),
            _ => found.push(child),
        }
        false
    });
    found
}

/// Anyone's own function may read a table. One that gives a `uuid` is taken to draw it at random.
fn may_read_rows(node: Tree) -> bool {
    use NodeTag::*;
    matches!(node.tag(), T_Aggref | T_WindowFunc | T_SubLink | T_RangeTblFunction)
        || !functions(node).into_iter().all(is_built_in) && node.sql_type().oid != pg_sys::UUIDOID
}

/// Whether it has a type. The others are clauses that hold expressions.
fn is_expression(node: Tree) -> bool {
    use NodeTag::*;
    let has_type = matches!(
        node.tag(),
        T_Var | T_FuncExpr | T_OpExpr | T_Aggref | T_WindowFunc | T_CaseExpr | T_CoalesceExpr | T_MinMaxExpr
    );
    has_type
        || matches!(node.tag(), T_RelabelType | T_CoerceViaIO | T_SubscriptingRef | T_FieldSelect | T_SubLink)
}

/// Whether it is a cast that leaves distinct values distinct, and prints them as before.
fn keeps_value(node: Tree, children: &[Tree]) -> bool {
    let is_whole =
        |node: Tree| matches!(node.sql_type().oid, pg_sys::INT2OID | pg_sys::INT4OID | pg_sys::INT8OID);
    match (node.tag(), node.get::<pg_sys::FuncExpr>(), children) {
        (NodeTag::T_RelabelType | NodeTag::T_CoerceToDomain | NodeTag::T_CollateExpr, ..) => true,
        (NodeTag::T_CoerceViaIO, ..) => node.sql_type().oid == pg_sys::TEXTOID,
        (_, Some(call), [argument]) => {
            call.funcformat != pg_sys::CoercionForm::COERCE_EXPLICIT_CALL
                && is_whole(node)
                && is_whole(*argument)
        }
        _ => false,
    }
}

/// A NULL counts as zero, which has no decimal places either.
fn number_text(constant: &pg_sys::Const) -> Option<String> {
    match constant.consttype {
        _ if constant.constisnull => Some("0".to_owned()),
        pg_sys::INT2OID | pg_sys::INT4OID | pg_sys::INT8OID | pg_sys::NUMERICOID => printed(constant),
        _ => None,
    }
}

fn printed(constant: &pg_sys::Const) -> Option<String> {
    let (mut function, mut is_long) = (Oid::INVALID, false);
    // SAFETY: the type's own output function, on a value that is not NULL.
    (!constant.constisnull).then(|| unsafe {
        pg_sys::getTypeOutputInfo(constant.consttype, &mut function, &mut is_long);
        tree::text(pg_sys::OidOutputFunctionCall(function, constant.constvalue))
    })
}

fn scale(node: Tree, function: Option<&str>, arguments: &[Tree], parts: &[Trace]) -> Option<i32> {
    let mut scales = parts.iter().map(|part| part.scale);
    let most = || Trace::of_all(parts.iter().cloned()).scale;
    match (function.map(|name| name.trim_start_matches("numeric_")), arguments) {
        _ if matches!(
            node.tag(),
            NodeTag::T_CoalesceExpr | NodeTag::T_MinMaxExpr | NodeTag::T_NullIfExpr
        ) =>
        {
            most()
        }
        (Some("add" | "sub" | "mod" | "lag" | "lead"), _) => most(),
        (Some("mul"), _) => scales.sum(),
        (Some("sum" | "min" | "max" | "abs" | "uminus" | "numeric" | "first_value" | "last_value"), _) => {
            scales.next()?
        }
        (Some("round" | "trunc" | "floor" | "ceil" | "ceiling" | "sign"), [_]) => Some(0),
        _ if function == Some("div") => Some(0),
        (Some("round" | "trunc"), [_, places]) => {
            Some(number_text(places.get()?)?.parse::<i32>().ok()?.max(0))
        }
        // A Julian date holds the time as a fraction of a day.
        (Some("extract"), [field, _]) => (!printed(field.get()?)?.starts_with(['j', 'J'])).then_some(6),
        _ => None,
    }
}

/// The functions that this node itself calls.
pub fn functions(node: Tree) -> Vec<Oid> {
    unsafe extern "C-unwind" fn add(function: Oid, found: *mut c_void) -> bool {
        // SAFETY: `found` is the vector below.
        unsafe { (*found.cast::<Vec<Oid>>()).push(function) };
        false
    }
    let mut found = Vec::new();
    // SAFETY: Postgres calls `add` with `found`, which outlives the call.
    unsafe { pg_sys::check_functions_in_node(node.ptr(), Some(add), (&raw mut found).cast()) };
    found
}

fn is_built_in(function: Oid) -> bool {
    function.to_u32() < pg_sys::FirstNormalObjectId
}

/// Whether the node may give another value for the same arguments in a later run. Anyone's own
/// function may, since it can be replaced.
pub fn varies(node: Tree) -> bool {
    /// How the names start of the stable functions that depend only on settings that a run fixes.
    const SETTLED: [&str; 13] = [
        "date",
        "time",
        "interval",
        "extract",
        "make_",
        "to_",
        "concat",
        "format",
        "json",
        "array_",
        "anytextcat",
        "textanycat",
        "generate_series",
    ];
    let may_vary = |function: Oid| {
        // SAFETY: a catalog lookup.
        match unsafe { pg_sys::func_volatile(function) } as u8 {
            _ if !is_built_in(function) => true,
            pg_sys::PROVOLATILE_IMMUTABLE => false,
            pg_sys::PROVOLATILE_STABLE => {
                let name = catalog::function_name(function);
                name.starts_with("to_reg")
                    || !(name.ends_with("_out") || SETTLED.iter().any(|start| name.starts_with(start)))
            }
            _ => true,
        }
    };
    matches!(node.tag(), NodeTag::T_SQLValueFunction | NodeTag::T_TableSampleClause)
        || functions(node).into_iter().any(may_vary)
}

/// An argument of the node, if it is a call of this function of Weir's.
pub fn weir_argument(node: Tree, function: &str, index: usize) -> Option<Tree> {
    let call = node.get::<pg_sys::FuncExpr>().filter(|call| !is_built_in(call.funcid))?;
    // SAFETY: catalog lookups.
    let schema = unsafe { tree::text(pg_sys::get_namespace_name(pg_sys::get_func_namespace(call.funcid))) };
    tree::nth(call.args, index)
        .filter(|_| schema == "weir" && catalog::function_name(call.funcid) == function)
}
