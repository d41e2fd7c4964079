//! Reads, builds and rewrites Postgres's node trees, so that planning code needs no `unsafe`.
//!
//! One contract holds for the whole module: a pointer passed in is null or a field of a live tree,
//! and no result is kept past the memory context that holds that tree. Downcasts check the tag.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{self, NonNull};

use pgrx::pg_guard;
use pgrx::pg_sys::{self, Datum, List, Node, NodeTag, Oid};

/// A struct that starts with this tag.
pub trait Tagged: Default + 'static {
    const TAG: NodeTag;
}

macro_rules! tagged {
    ($($name:ident = $tag:ident),* $(,)?) => {
        $(impl Tagged for pg_sys::$name { const TAG: NodeTag = NodeTag::$tag; })*
    };
}

tagged! {
    Aggref = T_Aggref, ArrayCoerceExpr = T_ArrayCoerceExpr, SubscriptingRef = T_SubscriptingRef, Alias = T_Alias, ArrayExpr = T_ArrayExpr, BoolExpr = T_BoolExpr, BooleanTest = T_BooleanTest,
    CaseExpr = T_CaseExpr, CaseTestExpr = T_CaseTestExpr, CaseWhen = T_CaseWhen, CoalesceExpr = T_CoalesceExpr,
    CoerceViaIO = T_CoerceViaIO, CommonTableExpr = T_CommonTableExpr, Const = T_Const, CustomPath = T_CustomPath,
    CustomScan = T_CustomScan, FromExpr = T_FromExpr, FuncExpr = T_FuncExpr, GroupingFunc = T_GroupingFunc,
    JoinExpr = T_JoinExpr, List = T_List, MinMaxExpr = T_MinMaxExpr, NullTest = T_NullTest, OpExpr = T_OpExpr,
    Param = T_Param, Query = T_Query, RangeTblEntry = T_RangeTblEntry, RangeTblFunction = T_RangeTblFunction,
    RangeTblRef = T_RangeTblRef, RelabelType = T_RelabelType, RestrictInfo = T_RestrictInfo,
    RowExpr = T_RowExpr, ScalarArrayOpExpr = T_ScalarArrayOpExpr,
    SetOperationStmt = T_SetOperationStmt, SortGroupClause = T_SortGroupClause, String = T_String, SubLink = T_SubLink,
    TargetEntry = T_TargetEntry, Var = T_Var, WindowClause = T_WindowClause, WindowFunc = T_WindowFunc,
}
tagged! {
    AlterTableCmd = T_AlterTableCmd, AlterTableStmt = T_AlterTableStmt, CallContext = T_CallContext, DefElem = T_DefElem,
    EventTriggerData = T_EventTriggerData, RenameStmt = T_RenameStmt, VariableSetStmt = T_VariableSetStmt,
    ExplainStmt = T_ExplainStmt, CreateTableAsStmt = T_CreateTableAsStmt, DropStmt = T_DropStmt,
    AlterObjectSchemaStmt = T_AlterObjectSchemaStmt, DiscardStmt = T_DiscardStmt,
    AlterForeignServerStmt = T_AlterForeignServerStmt, RawStmt = T_RawStmt, PlannedStmt = T_PlannedStmt,
    OnConflictExpr = T_OnConflictExpr, MergeAction = T_MergeAction, WithCheckOption = T_WithCheckOption,
    RowCompareExpr = T_RowCompareExpr, CustomScanState = T_CustomScanState, AlterEnumStmt = T_AlterEnumStmt,
}
#[cfg(not(feature = "pg15"))]
tagged! { RTEPermissionInfo = T_RTEPermissionInfo }

/// A node of any kind.
#[derive(Clone, Copy)]
pub struct Tree(NonNull<Node>);

impl Tree {
    pub fn at<T>(pointer: *mut T) -> Option<Self> {
        NonNull::new(pointer.cast()).map(Self)
    }

    pub fn of<T: Tagged>(node: &T) -> Self {
        Self(NonNull::from(node).cast())
    }

    pub fn ptr<T>(self) -> *mut T {
        self.0.as_ptr().cast()
    }

    pub fn tag(self) -> NodeTag {
        // SAFETY: every node starts with its tag.
        unsafe { self.0.as_ref().type_ }
    }

    pub fn get<T: Tagged>(self) -> Option<&'static mut T> {
        // SAFETY: the tag says that this is a `T`.
        (self.tag() == T::TAG).then(|| unsafe { &mut *self.ptr() })
    }

    /// An operator's call, or one of the two other kinds of node that share its struct.
    pub fn operator(self) -> Option<&'static mut pg_sys::OpExpr> {
        let shares =
            matches!(self.tag(), NodeTag::T_OpExpr | NodeTag::T_DistinctExpr | NodeTag::T_NullIfExpr);
        // SAFETY: these three tags have one layout.
        shares.then(|| unsafe { &mut *self.ptr() })
    }

    pub fn copy(self) -> Self {
        // SAFETY: the module's contract.
        Self::at(unsafe { pg_sys::copyObjectImpl(self.ptr()) }).unwrap_or(self)
    }

    pub fn equals(self, other: Self) -> bool {
        // SAFETY: the module's contract.
        unsafe { pg_sys::equal(self.ptr(), other.ptr()) }
    }

    pub fn sql_type(self) -> SqlType {
        // SAFETY: these raise for a node that is no expression.
        unsafe {
            let node = self.ptr();
            SqlType {
                oid: pg_sys::exprType(node),
                typmod: pg_sys::exprTypmod(node),
                collation: pg_sys::exprCollation(node),
            }
        }
    }

    /// A constant's value as text, unless it is NULL.
    pub fn printed(self) -> Option<String> {
        let constant = self.get::<pg_sys::Const>().filter(|constant| !constant.constisnull)?;
        let (mut function, mut is_long) = (Oid::INVALID, false);
        // SAFETY: the type's own output function, on a value that is not NULL.
        unsafe {
            pg_sys::getTypeOutputInfo(constant.consttype, &mut function, &mut is_long);
            Some(text(pg_sys::OidOutputFunctionCall(function, constant.constvalue)))
        }
    }

    pub fn is_volatile(self) -> bool {
        // SAFETY: the module's contract.
        unsafe { pg_sys::contain_volatile_functions(self.ptr()) }
    }

    /// Simplified as Postgres's planner would: constants folded and SQL functions inlined.
    pub fn folded(self) -> Self {
        // SAFETY: the planner state is optional.
        Self::at(unsafe { pg_sys::eval_const_expressions(ptr::null_mut(), self.ptr()) }).unwrap_or(self)
    }

    /// A folded condition, with the terms that all arms of an OR share taken out of it.
    pub fn canonical(self) -> Self {
        // SAFETY: the module's contract.
        Self::at(unsafe { pg_sys::canonicalize_qual(self.ptr(), false) }).unwrap_or(self)
    }

    /// Cast to a type that the parser has found it to be compatible with.
    pub fn coerced(self, ty: Oid) -> Self {
        // SAFETY: the parser state is optional.
        Self::at(unsafe { pg_sys::coerce_to_common_type(ptr::null_mut(), self.ptr(), ty, c"Weir".as_ptr()) })
            .unwrap_or(self)
    }

    pub fn conjuncts(self) -> Vec<Self> {
        match self.get::<pg_sys::BoolExpr>() {
            Some(and) if and.boolop == pg_sys::BoolExprType::AND_EXPR => {
                trees(and.args).into_iter().flat_map(Self::conjuncts).collect()
            }
            _ => vec![self],
        }
    }

    /// Makes references to range table entry `from` refer to `to`, in place.
    pub fn renumber(self, from: usize, to: usize) {
        // SAFETY: the module's contract.
        unsafe { pg_sys::ChangeVarNodes(self.ptr(), from as i32, to as i32, 0) }
    }

    /// Adjusts a query, in place, for moving one level further from the queries around it.
    pub fn sink(self) {
        // SAFETY: the module's contract.
        unsafe { pg_sys::IncrementVarSublevelsUp(self.ptr(), 1, 1) }
    }

    /// Whether `test` holds for a node directly beneath this one. Range table entries are nodes too.
    pub fn any_child(self, mut test: &mut dyn FnMut(Self) -> bool) -> bool {
        #[pg_guard]
        unsafe extern "C-unwind" fn visit(node: *mut Node, test: *mut c_void) -> bool {
            // SAFETY: `test` is the closure below, which outlives the walk.
            let test = unsafe { &mut *test.cast::<&mut dyn FnMut(Tree) -> bool>() };
            Tree::at(node).is_some_and(test)
        }
        let test = (&raw mut test).cast();
        // SAFETY: the walkers call `visit` with `test`. The query's walker descends into range table
        // entries itself, and the expression walker leaves a query alone.
        unsafe {
            match self.tag() {
                NodeTag::T_RangeTblEntry => false,
                NodeTag::T_Query => pg_sys::query_tree_walker(
                    self.ptr(),
                    Some(visit),
                    test,
                    pg_sys::QTW_EXAMINE_RTES_BEFORE as i32,
                ),
                _ => pg_sys::expression_tree_walker(self.ptr(), Some(visit), test),
            }
        }
    }

    /// Whether `test` holds anywhere in the tree. It also gets the number of queries around the
    /// node, among which this tree's root counts.
    pub fn any(self, test: &mut dyn FnMut(Self, u32) -> bool) -> bool {
        fn visit(tree: Tree, depth: u32, test: &mut dyn FnMut(Tree, u32) -> bool) -> bool {
            let inner = depth + u32::from(tree.tag() == NodeTag::T_Query);
            test(tree, depth) || tree.any_child(&mut |child| visit(child, inner, test))
        }
        visit(self, 0, test)
    }

    /// A copy of this node whose children are what `change` makes of them.
    pub fn with_children(self, mut change: &mut dyn FnMut(Self) -> Self) -> Self {
        #[pg_guard]
        unsafe extern "C-unwind" fn visit(node: *mut Node, change: *mut c_void) -> *mut Node {
            // SAFETY: `change` is the closure below, which outlives the walk.
            let change = unsafe { &mut *change.cast::<&mut dyn FnMut(Tree) -> Tree>() };
            Tree::at(node).map_or(node, |tree| change(tree).ptr())
        }
        let change = (&raw mut change).cast();
        // SAFETY: the mutators call `visit` with `change`. Postgres 15 declares no parameters for it.
        let copy = unsafe {
            #[cfg(feature = "pg15")]
            let (query, expression, visit) = (
                pg_sys::query_tree_mutator,
                pg_sys::expression_tree_mutator,
                std::mem::transmute::<
                    unsafe extern "C-unwind" fn(_, _) -> _,
                    unsafe extern "C-unwind" fn() -> _,
                >(visit),
            );
            #[cfg(not(feature = "pg15"))]
            let (query, expression) = (pg_sys::query_tree_mutator_impl, pg_sys::expression_tree_mutator_impl);
            match self.tag() {
                NodeTag::T_Query => query(self.ptr(), Some(visit), change, 0).cast(),
                _ => expression(self.ptr(), Some(visit), change),
            }
        };
        Self::at(copy).unwrap_or(self)
    }

    /// A copy in which the outermost nodes that `with` has a replacement for are replaced. It gets
    /// the depth that [`Tree::any`] describes.
    pub fn replacing(self, with: &mut dyn FnMut(Self, u32) -> Option<Self>) -> Self {
        fn visit(tree: Tree, depth: u32, with: &mut dyn FnMut(Tree, u32) -> Option<Tree>) -> Tree {
            let inner = depth + u32::from(tree.tag() == NodeTag::T_Query);
            with(tree, depth).unwrap_or_else(|| tree.with_children(&mut |child| visit(child, inner, with)))
        }
        visit(self, 0, with)
    }

    /// How many query levels up this node refers, if it is one that refers to a level.
    pub fn levels_up(self) -> Option<u32> {
        let cte = |entry: &mut pg_sys::RangeTblEntry| {
            (entry.rtekind == pg_sys::RTEKind::RTE_CTE).then_some(entry.ctelevelsup)
        };
        match self.tag() {
            NodeTag::T_Var => self.get::<pg_sys::Var>().map(|var| var.varlevelsup),
            NodeTag::T_Aggref => self.get::<pg_sys::Aggref>().map(|call| call.agglevelsup),
            NodeTag::T_GroupingFunc => self.get::<pg_sys::GroupingFunc>().map(|call| call.agglevelsup),
            _ => self.get().and_then(cte),
        }
    }

    /// Whether nothing in the tree refers to a query around it.
    pub fn is_closed(self) -> bool {
        !self.any(&mut |node, depth| node.levels_up().is_some_and(|up| up >= depth))
    }
}

#[derive(Clone, Copy)]
pub struct SqlType {
    pub oid: Oid,
    pub typmod: i32,
    pub collation: Oid,
}

impl SqlType {
    pub fn plain(oid: Oid) -> Self {
        Self { oid, typmod: -1, collation: pg_sys::InvalidOid }
    }

    /// The length of the type's values, and whether they are passed by value.
    pub fn layout(self) -> (i16, bool) {
        let (mut length, mut by_value) = (0, false);
        // SAFETY: a catalog lookup into two locals.
        unsafe { pg_sys::get_typlenbyval(self.oid, &mut length, &mut by_value) };
        (length, by_value)
    }

    pub fn var(self, entry: usize, attnum: i16) -> Tree {
        // SAFETY: allocates a node.
        Tree::of(unsafe { &*pg_sys::makeVar(entry as _, attnum, self.oid, self.typmod, self.collation, 0) })
    }

    /// The external parameter `$number`.
    pub fn param(self, number: usize) -> Tree {
        Tree::of(make::<pg_sys::Param>(|param| {
            param.paramkind = pg_sys::ParamKind::PARAM_EXTERN;
            (param.paramid, param.location) = (number as i32, -1);
            (param.paramtype, param.paramtypmod, param.paramcollid) = (self.oid, self.typmod, self.collation);
        }))
    }

    /// A constant that holds its own copy of `value`, a datum of this type.
    pub fn constant(self, value: Option<Datum>) -> Tree {
        let ((length, by_value), datum) = (self.layout(), value.unwrap_or(Datum::null()));
        // SAFETY: the datum has this type. `makeConst` detoasts, and the copy takes the bytes along.
        let constant = unsafe {
            &*pg_sys::makeConst(
                self.oid,
                self.typmod,
                self.collation,
                length.into(),
                datum,
                value.is_none(),
                by_value,
            )
        };
        Tree::of(constant).copy()
    }
}

/// A new, zeroed node in the current memory context.
pub fn make<T: Tagged>(fill: impl FnOnce(&mut T)) -> &'static mut T {
    // SAFETY: zero is a valid value of every field of a node, and the tag comes first.
    let node = unsafe {
        let node = pg_sys::palloc0(size_of::<T>());
        node.cast::<NodeTag>().write(T::TAG);
        &mut *node.cast()
    };
    fill(node);
    node
}

pub fn get<T: Tagged, P>(pointer: *mut P) -> Option<&'static mut T> {
    Tree::at(pointer)?.get()
}

/// The statement that fired an event trigger. `None` if the function was called in another way.
pub fn triggering_statement(call: pg_sys::FunctionCallInfo) -> Option<Tree> {
    // SAFETY: Postgres passes a call whose context is null or a node.
    Tree::at(get::<pg_sys::EventTriggerData, _>(unsafe { (*call).context })?.parsetree)
}

pub fn copy<T: Tagged>(node: &T) -> &'static mut T {
    // SAFETY: a copy has the type of its original.
    unsafe { &mut *Tree::of(node).copy().ptr() }
}

pub fn nullable<T>(tree: Option<Tree>) -> *mut T {
    tree.map_or(ptr::null_mut(), Tree::ptr)
}

fn cells(list: *mut List) -> &'static [pg_sys::ListCell] {
    // SAFETY: a list is null, or has `length` cells.
    unsafe {
        list.as_ref().map_or(&[], |list| std::slice::from_raw_parts(list.elements, list.length as usize))
    }
}

pub fn length(list: *mut List) -> usize {
    cells(list).len()
}

pub fn nth(list: *mut List, index: usize) -> Option<Tree> {
    // SAFETY: the caller's list holds pointers.
    Tree::at(unsafe { cells(list).get(index)?.ptr_value })
}

/// The members of a list of nodes, without any that are null.
pub fn trees(list: *mut List) -> Vec<Tree> {
    (0..length(list)).filter_map(|index| nth(list, index)).collect()
}

/// The members of a list that are `T`s.
pub fn items<T: Tagged>(list: *mut List) -> Vec<&'static mut T> {
    trees(list).into_iter().filter_map(Tree::get).collect()
}

pub fn ints(list: *mut List) -> Vec<i32> {
    // SAFETY: any four bytes are an integer.
    cells(list).iter().map(|cell| unsafe { cell.int_value }).collect()
}

pub fn oids(list: *mut List) -> Vec<Oid> {
    ints(list).into_iter().map(|value| Oid::from(value as u32)).collect()
}

pub fn list(members: impl IntoIterator<Item = Tree>) -> *mut List {
    // SAFETY: appends to a list that starts empty.
    members.into_iter().fold(ptr::null_mut(), |list, member| unsafe { pg_sys::lappend(list, member.ptr()) })
}

pub fn oid_list(members: impl IntoIterator<Item = Oid>) -> *mut List {
    // SAFETY: as in `list`.
    members.into_iter().fold(ptr::null_mut(), |list, member| unsafe { pg_sys::lappend_oid(list, member) })
}

pub fn int_list(members: impl IntoIterator<Item = i32>) -> *mut List {
    // SAFETY: as in `list`.
    members.into_iter().fold(ptr::null_mut(), |list, member| unsafe { pg_sys::lappend_int(list, member) })
}

pub fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        String::new()
    } else {
        // SAFETY: Postgres's strings end in NUL.
        unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
    }
}

pub fn c_string(text: &str) -> *mut c_char {
    // SAFETY: copies a NUL-terminated string.
    unsafe { pg_sys::pstrdup(super::report::c_text(text).as_ptr()) }
}

pub fn string(text: &str) -> Tree {
    Tree::of(make::<pg_sys::String>(|node| node.sval = c_string(text)))
}

/// All the conditions as one, or `None` if there are none.
pub fn and(conditions: Vec<Tree>) -> Option<Tree> {
    if conditions.len() < 2 {
        return conditions.first().copied();
    }
    Some(Tree::of(make::<pg_sys::BoolExpr>(|and| {
        (and.boolop, and.args, and.location) = (pg_sys::BoolExprType::AND_EXPR, list(conditions), -1);
    })))
}
