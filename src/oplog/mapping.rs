//! The third stage: selecting namespaces, and mapping them from the source to the target.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use bson::{Timestamp, Uuid, doc};

use super::ddl::DdlKind;
use super::event::{EventKind, SourceEvent, TargetEvent};
use super::filter::NamespaceFilter;
use super::namespace::{NamespaceRef, SourceNamespace, TargetNamespace, VIEWS};
use super::raw_doc::RawDoc;
use super::renames::NamespaceRenames;
use super::subject::Subject;
use super::view_definition::rename_references;

/// The target's copy of each source collection, by the source's UUID.
pub(crate) type UuidMap = HashMap<Uuid, Route>;

pub(crate) struct Route {
    pub namespace: TargetNamespace,
    /// Earlier writes belong to a dropped collection that had the same UUID.
    pub created_at: Option<Timestamp>,
    /// Whether several shards can each have a document with the same `_id`, and the copy may be ahead.
    /// An insert or a delete could then replace the wrong document unnoticed.
    pub may_repeat_ids: bool,
}

/// The argument of a mapped command on a whole database that names that database on the source.
pub(crate) const SOURCE_DATABASE_KEY: &str = "sourceDatabase";

/// Explains [`NamespaceMapper::is_isolated`] in an error.
pub(crate) const ISOLATION_RULE: &str = "that needs a filter whose included names are all renamed, \
                                         to names that it does not include";

/// A name that a rule gives belongs to that rule. So a source namespace that would get the same name
/// in another way is a *collision*, and each target name has at most one source.
#[derive(Clone, Debug, Default)]
pub(crate) struct NamespaceMapper {
    /// It selects names of the source.
    pub filter: NamespaceFilter,
    pub renames: NamespaceRenames,
}

impl NamespaceMapper {
    /// Returns `None` if `source` is not replicated, or is a collision.
    pub fn map_namespace(&self, source: &SourceNamespace) -> Option<TargetNamespace> {
        let is_selected = self.filter.selects(source);
        is_selected.then(|| self.rename_namespace(source).ok())?
    }

    /// The inverse of [`NamespaceMapper::map_namespace`].
    pub fn unmap_namespace(&self, target: &TargetNamespace) -> Option<SourceNamespace> {
        let source = self.renames.apply_backward(target);
        (self.filter.selects(&source) && self.renames.apply_forward(&source) == *target)
            .then_some(source)
    }

    pub fn selects_target(&self, target: &TargetNamespace) -> bool {
        self.unmap_namespace(target).is_some()
    }

    /// The target's name for `source`, whether or not that is selected. It fails for a collision.
    pub fn rename_namespace(&self, source: &SourceNamespace) -> Result<TargetNamespace, String> {
        let target = self.renames.apply_forward(source);
        let owner = self.renames.apply_backward(&target);
        if owner == *source {
            return Ok(target);
        }
        Err(format!(
            "the source's {:?} and {:?} would both be {:?} on the target: rename or exclude the first",
            source.to_logical(),
            owner.to_logical(),
            target.to_logical()
        ))
    }

    /// The options of the collection or view `source`, with the target's names in a view's definition.
    pub fn map_options(
        &self,
        source: &SourceNamespace,
        options: &RawDoc,
    ) -> Result<RawDoc, String> {
        if self.renames.is_empty() || !options.contains("viewOn") {
            return Ok(options.clone());
        }
        let view = self.rename_namespace(source)?;
        let rename = |collection: &str| {
            let reference = source.with_collection(collection);
            let renamed = self.rename_namespace(&reference)?;
            if renamed.database() == view.database() {
                return Ok(renamed.collection().to_owned());
            }
            Err(format!(
                "it reads {reference:?}, and on the target {view:?} could not read {renamed:?} in \
                 another database: rename both into one database, or exclude the view"
            ))
        };
        rename_references(options, &rename)
            .map_err(|reason| format!("the view {source:?} cannot be renamed: {reason}"))
    }

    /// Like [`NamespaceMapper::map_options`], and also returns the target's name.
    pub fn map_definition(
        &self,
        source: &SourceNamespace,
        options: &RawDoc,
    ) -> Result<(TargetNamespace, RawDoc), String> {
        Ok((
            self.rename_namespace(source)?,
            self.map_options(source, options)?,
        ))
    }

    /// A filter for the target that matches every replicated name. It can match others too.
    pub fn build_target_filter(&self) -> NamespaceFilter {
        let rename = |name: &str| self.renames.apply_forward(&SourceNamespace::from(name));
        let new_names = self.renames.iter_rules().map(|rule| rule.1);
        let mut filter = NamespaceFilter::new();
        for name in self.filter.iter_included() {
            let renamed: TargetNamespace = rename(name);
            filter = filter.include(renamed.as_str());
        }
        if !filter.takes_everything() {
            let new_collections = new_names.clone().filter(|it| it.contains('.'));
            filter = new_collections.fold(filter, NamespaceFilter::include);
        }
        for name in self.filter.iter_excluded() {
            if let Ok(renamed) = self.rename_namespace(&name.into())
                && !new_names
                    .clone()
                    .any(|it| renamed.as_ref().contains(parse_name(it)))
            {
                filter = filter.exclude(renamed.as_str());
            }
        }
        filter
    }

    /// The mapper that takes the replicated names from the target back to the source.
    pub fn to_inverse(&self) -> NamespaceMapper {
        NamespaceMapper {
            filter: self.build_target_filter(),
            renames: self.renames.to_inverse(),
        }
    }

    /// The target's databases that can have a selected part of the source's `database`.
    pub fn list_target_databases(&self, database: &str) -> BTreeSet<String> {
        let mut databases = BTreeSet::new();
        if let Some(renamed) = self.map_namespace(&database.into())
            && self.build_target_filter().selects(&renamed)
        {
            databases.insert(renamed.as_str().to_owned());
        }
        for (from, to) in self.renames.iter_rules() {
            if SourceNamespace::from(from).database() == database {
                databases.insert(TargetNamespace::from(to).database().to_owned());
            }
        }
        databases
    }

    /// Whether no name that is written can be selected, so that the target may be the source itself.
    pub fn is_isolated(&self) -> bool {
        let target_filter = self.build_target_filter();
        let overlaps_source = |written: &str| {
            let mut included = self.filter.iter_included().map(parse_name);
            included.any(|it| it.contains(parse_name(written)) || parse_name(written).contains(it))
        };
        let mut written = target_filter.iter_included().peekable();
        written.peek().is_some() && !written.any(overlaps_source)
    }

    /// Where the target may be the source itself, a database that is read is the application's.
    pub fn may_drop_database(&self, database: &str) -> bool {
        !(self.filter.matches_namespace(parse_name(database)) && self.is_isolated())
    }

    /// Describes a rule that has no effect, because the filter leaves out its source.
    pub fn find_unselected_rule(&self) -> Option<String> {
        let mut sources = self.renames.iter_rules().map(|rule| rule.0);
        let name = sources.find(|it| !self.filter.matches_namespace(parse_name(it)))?;
        Some(format!(
            "{name:?} is renamed, but {} leaves it out",
            self.filter
        ))
    }

    /// A filter that includes the source's name of each rule.
    pub fn build_renamed_filter(&self) -> NamespaceFilter {
        let sources = self.renames.iter_rules().map(|rule| rule.0);
        sources.fold(NamespaceFilter::new(), NamespaceFilter::include)
    }

    /// Returns `None` if `event` is not replicated. With `routes`, only writes are replicated, and
    /// their UUIDs select the target's collections.
    pub fn map_event(
        &self,
        mut event: SourceEvent,
        routes: Option<&UuidMap>,
    ) -> Result<Option<TargetEvent>, String> {
        let namespace = match routes {
            Some(routes) => find_route(&event, routes).map(|route| {
                event.flags.is_stale = route.may_repeat_ids && event.kind != EventKind::Update;
                route.namespace.clone()
            }),
            None if self.selects_event(&event)? => self.rename_event(&mut event)?,
            None => None,
        };
        let Some(namespace) = namespace else {
            return Ok(None);
        };
        if !event.is_ddl() && event.find_id().is_none() {
            return Err(format!("its write to {namespace:?} has no _id"));
        }
        let new_namespace = event.new_namespace.as_ref();
        let new_namespace = new_namespace
            .map(|it| self.rename_namespace(it))
            .transpose()?;
        Ok(Some(event.relocate(namespace, new_namespace)))
    }

    /// Maps the arguments of `event`, and returns its namespace on the target.
    fn rename_event(&self, event: &mut SourceEvent) -> Result<Option<TargetNamespace>, String> {
        if matches!(
            event.kind,
            EventKind::Ddl(DdlKind::DropDatabase | DdlKind::DropAllViews)
        ) {
            event.set_arguments(&doc! { SOURCE_DATABASE_KEY: event.namespace.database() }.into());
            return Ok(Some(self.renames.apply_forward(&event.namespace)));
        }
        if self.renames.is_empty() {
            return Ok(Some(event.namespace.relocate()));
        }
        if event.is_ddl() {
            event.set_arguments(&self.map_options(&event.namespace, &event.to_arguments())?);
        }
        match self.rename_namespace(&event.namespace) {
            // Every database has its own `system.views`, which holds no data of the collision.
            Err(_) if event.namespace.is_server_owned() => Ok(None),
            renamed => renamed.map(Some),
        }
    }

    /// Fails for a rename of which only one side is replicated.
    pub fn selects_event(&self, event: &SourceEvent) -> Result<bool, String> {
        let (filter, namespace) = (&self.filter, event.namespace.as_ref());
        if let Some(to) = event.new_namespace.as_ref().map(|to| to.as_ref()) {
            let checked = filter.check_rename(namespace, to);
            checked.map_err(|error| error.to_string())?;
            if namespace.is_internal() != to.is_internal() {
                return Err("it renames a collection to or from an internal database".into());
            }
        }
        Ok(match event.kind {
            EventKind::Ddl(kind) if kind.is_view_write() => {
                let views = event.namespace.with_collection(VIEWS);
                !namespace.is_internal()
                    && filter.matches_subject(&Subject::View(namespace, views.as_ref()))
            }
            // It shows whether a later drop of all views is a user's.
            EventKind::Ddl(_) if event.flags.is_merged && event.namespace.collection() == VIEWS => {
                true
            }
            // A command on all of `admin` may affect any database, so the planner must see it.
            _ => event.namespace.as_str() == "admin" || filter.selects(&event.namespace),
        })
    }
}

/// The form in which it is stored, and compared with that of a later run.
impl fmt::Display for NamespaceMapper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.filter.takes_everything(), self.renames.is_empty()) {
            (_, true) => self.filter.fmt(f),
            (true, false) => self.renames.fmt(f),
            (false, false) => write!(f, "{} {}", self.filter, self.renames),
        }
    }
}

fn parse_name(name: &str) -> NamespaceRef<'_> {
    NamespaceRef::parse(name.as_bytes())
}

fn find_route<'a>(event: &SourceEvent, routes: &'a UuidMap) -> Option<&'a Route> {
    let route = routes.get(&event.source_uuid?)?;
    (!event.is_ddl() && Some(event.entry.ts) >= route.created_at).then_some(route)
}
