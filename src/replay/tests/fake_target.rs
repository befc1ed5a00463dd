//! An in-memory catalog that runs the planners' commands as a server would.

use bson::{Document, Uuid, doc};

use crate::catalog::command::Command;
use crate::catalog::reader::CatalogReader;
use crate::catalog::spec::{Catalog, Collection};
use crate::mongo::error::CommandResult;
use crate::oplog::event::TargetEvent;
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::namespace::{OnTarget, TargetNamespace};
use crate::oplog::position::Position;
use crate::oplog::raw_doc::RawDoc;
use crate::oplog::tests::entries::decode_entry;
use crate::replay::batcher::Batcher;

pub fn parse_name(name: &str) -> TargetNamespace {
    TargetNamespace::parse(name).unwrap()
}

pub fn to_document(raw: &RawDoc) -> Document {
    Document::from_reader(raw.as_bytes()).unwrap()
}

/// The events of `entries` with their positions, as the pipeline batches them.
pub fn build_events(entries: impl IntoIterator<Item = Document>) -> Vec<TargetEvent> {
    let (mapper, mut batcher) = (
        NamespaceMapper::default(),
        Batcher::new(Position::default()),
    );
    for (seq, entry) in (1..).zip(entries) {
        let decoded = decode_entry(entry, seq).unwrap().into_iter();
        let mut events =
            Vec::from_iter(decoded.map(|it| mapper.map_event(it, None).unwrap().unwrap()));
        batcher.push_entry(events[0].entry, None, &mut events);
    }
    batcher.take_batch().unwrap().events
}

#[derive(Default)]
pub struct FakeTarget {
    pub collections: Catalog<OnTarget>,
}

impl CatalogReader for FakeTarget {
    fn read_collection(&mut self, name: &TargetNamespace) -> CommandResult<Option<Collection>> {
        Ok(self.collections.get(name).cloned())
    }

    fn read_database(&mut self, database: &str) -> CommandResult<Catalog<OnTarget>> {
        let mut collections = self.collections.clone();
        collections.retain(|name, _| name.database() == database);
        Ok(collections)
    }
}

impl FakeTarget {
    pub fn add_collection(&mut self, name: &str, options: Document, indexes: &[Document]) {
        let collection = Collection {
            uuid: (!options.contains_key("viewOn")).then(Uuid::new),
            options: options.into(),
            indexes: indexes.iter().cloned().map(RawDoc::from).collect(),
            ..Collection::default()
        };
        self.collections.insert(parse_name(name), collection);
    }

    /// Panics if the server would answer with an error that `command` does not ignore.
    pub fn execute(&mut self, command: &Command) {
        // See `drop_database`.
        let is_used =
            |name: &TargetNamespace| name.database() == command.database && !name.is_server_owned();
        if command.body.contains("dropDatabase") && self.collections.keys().any(is_used) {
            return;
        }
        if let Err(code) = self.run_command(&command.database, to_document(&command.body)) {
            assert!(
                command.ignored_codes.contains(&code),
                "code {code} for {command:?}"
            );
        }
    }

    fn run_command(&mut self, database: &str, mut body: Document) -> Result<(), i32> {
        let (not_found, index_not_found, exists) = (26, 27, 48);
        let verb = body.keys().next().unwrap().clone();
        let subject = body.remove(&verb).unwrap();
        let subject = subject.as_str().unwrap_or_default();
        let name = TargetNamespace::new(database, subject);
        match verb.as_str() {
            "create" if self.collections.contains_key(&name) => return Err(exists),
            "create" => self.add_collection(name.as_str(), body, &[]),
            "drop" => _ = self.collections.remove(&name).ok_or(not_found)?,
            "dropDatabase" => self.collections.retain(|it, _| it.database() != database),
            "renameCollection" => {
                let moved = self
                    .collections
                    .remove(&parse_name(subject))
                    .ok_or(not_found)?;
                let replaced = self
                    .collections
                    .insert(parse_name(body.get_str("to").unwrap()), moved);
                assert!(replaced.is_none() || body.get_bool("dropTarget").unwrap());
            }
            "collMod" => self
                .collections
                .get_mut(&name)
                .ok_or(not_found)?
                .options
                .extend(&body.into()),
            "createIndexes" => {
                let indexes = &mut self.collections.get_mut(&name).ok_or(not_found)?.indexes;
                for index in body.get_array("indexes").unwrap() {
                    let mut index = index.as_document().unwrap().clone();
                    assert_eq!(
                        index.remove("collation"),
                        Some(doc! { "locale": "simple" }.into())
                    );
                    indexes.extend(Some(RawDoc::from(index)).filter(|it| !indexes.contains(it)));
                }
            }
            "dropIndexes" => {
                let indexes = &mut self.collections.get_mut(&name).ok_or(not_found)?.indexes;
                let found = indexes
                    .iter()
                    .position(|it| it.get_str("name") == body.get_str("index").ok());
                indexes.remove(found.ok_or(index_not_found)?);
            }
            other => panic!("the fake has no command {other}"),
        }
        Ok(())
    }
}
