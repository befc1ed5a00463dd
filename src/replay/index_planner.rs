//! Planning to build, modify and drop the indexes of one collection.
//!
//! Until the target is consistent, its documents are from different moments, and may violate an
//! index that the source's never did. So a new index is deferred until then.

use crate::catalog::commands::{create_indexes, drop_index};
use crate::catalog::diff::is_equivalent;
use crate::catalog::spec::{
    Collection, apply_index_change, get_index_name, is_unique_index, resolve_key_pattern,
};
use crate::oplog::namespace::TargetNamespace;
use crate::oplog::raw_doc::RawDoc;
use crate::target::catalog::Plan;
use crate::target::metadata::CollectionMetadata;
use crate::target::ttl::disarm_index;

pub(super) struct IndexPlanner<'a> {
    pub name: &'a TargetNamespace,
    /// It is empty if the target lacks the collection.
    pub found: &'a Collection,
    pub metadata: &'a mut CollectionMetadata,
    pub plan: &'a mut Plan,
    pub is_consistent: bool,
}

impl IndexPlanner<'_> {
    pub fn create_indexes(&mut self, mut indexes: Vec<RawDoc>) {
        for index in &mut indexes {
            index.remove("ns");
            disarm_index(index, self.metadata);
        }
        if self.is_consistent {
            return self.plan.commands.push(create_indexes(self.name, indexes));
        }
        for index in indexes {
            // The copy may have this index, or a later one of the same name.
            let name = get_index_name(&index);
            self.remove_deferred(name);
            match self.found.find_index(name) {
                Some(existing) if is_equivalent(existing, &index) => continue,
                Some(_) => self.plan.commands.push(drop_index(self.name, name)),
                None => {}
            }
            self.metadata.deferred_indexes.push(index);
        }
    }

    pub fn drop_index(&mut self, name: &str) {
        if self
            .found
            .find_index(name)
            .is_some_and(|it| self.found.is_shard_key_index(it))
        {
            return self.metadata.remove_index_expiry(name);
        }
        if name == "*" {
            self.metadata.index_expiries.clear();
            self.metadata.deferred_indexes.clear();
        }
        self.metadata.remove_index_expiry(name);
        self.remove_deferred(name);
        self.plan.commands.push(drop_index(self.name, name));
    }

    /// Handles the `index` of a `collMod`. Returns what remains to be sent, if anything.
    pub fn modify_index(&mut self, mut change: RawDoc) -> Option<RawDoc> {
        resolve_key_pattern(
            &mut change,
            self.found
                .indexes
                .iter()
                .chain(&self.metadata.deferred_indexes),
        );
        let name = get_index_name(&change).to_owned();
        if let Some(existing) = self.found.find_index(&name).filter(|_| !self.is_consistent) {
            self.defer_index(existing);
        }
        let mut deferred_names = self.metadata.deferred_indexes.iter().map(get_index_name);
        let deferred_index = deferred_names.position(|deferred| deferred == name);
        if deferred_index.is_none() && !self.is_consistent {
            // A later entry drops it.
            return None;
        }
        disarm_index(&mut change, self.metadata);
        let Some(deferred) = deferred_index.map(|it| &mut self.metadata.deferred_indexes[it])
        else {
            // Without its TTL, it may only name the index.
            return change
                .fields()
                .any(|it| it.key != b"name")
                .then_some(change);
        };
        apply_index_change(deferred, &change);
        None
    }

    /// Defers the indexes that may have rejected a write: the unique ones, or else all.
    pub fn defer_constraints(&mut self) {
        let unique = Vec::from_iter(self.found.indexes.iter().filter(|it| is_unique_index(it)));
        if unique.is_empty() {
            self.defer_all();
        }
        unique.into_iter().for_each(|index| self.defer_index(index));
    }

    pub fn defer_all(&mut self) {
        self.found
            .indexes
            .iter()
            .for_each(|it| self.defer_index(it));
    }

    fn defer_index(&mut self, index: &RawDoc) {
        if self.found.is_shard_key_index(index) {
            return;
        }
        self.plan
            .commands
            .push(drop_index(self.name, get_index_name(index)));
        if !self.metadata.deferred_indexes.contains(index) {
            self.metadata.deferred_indexes.push(index.clone());
        }
    }

    fn remove_deferred(&mut self, name: &str) {
        let deferred = &mut self.metadata.deferred_indexes;
        deferred.retain(|index| get_index_name(index) != name);
    }
}
