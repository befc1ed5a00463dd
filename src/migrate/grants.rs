//! Applying a migration's filter and renames to a user or a role.

use std::collections::BTreeSet;

use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::namespace::{NamespaceRef, SourceNamespace};
use crate::oplog::raw_doc::RawDoc;

pub(super) struct GrantMapper<'a> {
    mapper: &'a NamespaceMapper,
    /// The unselected databases on which a grant was left out. The target may have another client's
    /// data under their names.
    pub omitted_databases: BTreeSet<String>,
}

impl<'a> GrantMapper<'a> {
    pub fn new(mapper: &'a NamespaceMapper) -> GrantMapper<'a> {
        GrantMapper {
            mapper,
            omitted_databases: BTreeSet::new(),
        }
    }

    /// Maps a document of `system.users` or `system.roles`, whose own name is at `name_key`. Returns
    /// `None` if its database is not selected.
    pub fn map_principal(
        &mut self,
        mut document: RawDoc,
        name_key: &str,
    ) -> Result<Option<RawDoc>, String> {
        let (Some(database), Some(name)) = (document.get_str("db"), document.get_str(name_key))
        else {
            return Err("it has no valid name".into());
        };
        if !self.is_selected(database) {
            return Ok(None);
        }
        let renamed = self.mapper.rename_namespace(&database.into())?;
        let id = format!("{}.{name}", renamed.database());
        document.insert("_id", id);
        document.insert("db", renamed.database());
        if let Some(roles) = document.get_docs("roles") {
            let mapped = roles
                .into_iter()
                .filter_map(|it| self.map_scope(it).transpose());
            document.insert_docs("roles", &mapped.collect::<Result<Vec<_>, _>>()?);
        }
        if let Some(privileges) = document.get_docs("privileges") {
            let mut mapped = Vec::new();
            for mut privilege in privileges {
                if let Some(resource) =
                    self.map_scope(privilege.get_doc("resource").unwrap_or_default())?
                {
                    privilege.insert_doc("resource", &resource);
                    mapped.push(privilege);
                }
            }
            document.insert_docs("privileges", &mapped);
        }
        Ok(Some(document))
    }

    pub fn is_selected(&self, database: &str) -> bool {
        self.mapper
            .filter
            .matches_namespace(NamespaceRef::parse(database.as_bytes()))
    }

    /// Maps the field `db`, and any collection that is named beside it. An empty name stands for all.
    /// A collision fails, since the grant would reach another collection's data.
    fn map_scope(&mut self, mut scope: RawDoc) -> Result<Option<RawDoc>, String> {
        let get_name = |key| scope.get_str(key).filter(|it| !it.is_empty());
        let Some(database) = get_name("db") else {
            return Ok(Some(scope));
        };
        if !self.is_selected(database) {
            self.omitted_databases.insert(database.into());
            return Ok(None);
        }
        let key = ["collection", "system_buckets"]
            .into_iter()
            .find(|key| get_name(key).is_some());
        let source = match key.and_then(get_name) {
            Some(collection) => SourceNamespace::new(database, collection),
            None => database.into(),
        };
        let renamed = self.mapper.rename_namespace(&source)?;
        scope.insert("db", renamed.database());
        if let Some(key) = key {
            scope.insert(key, renamed.collection());
        }
        Ok(Some(scope))
    }
}
