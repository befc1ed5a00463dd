//! Rewriting the collection names that a view's definition refers to.

use bson::spec::ElementType;

use super::raw_doc::RawDoc;
use crate::format::builder::Builder;
use crate::format::fields::{Field, Fields};

/// MongoDB stores no document that nests deeper.
const MAX_DEPTH: usize = 200;

/// What a value of a definition is, which its parent and its key determine.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Definition,
    Pipeline,
    Stage,
    /// A collection's name.
    Reference,
    /// The argument of `$lookup` or `$graphLookup`.
    Lookup,
    /// The argument of `$unionWith`, which is a document or only a name.
    Union,
    /// The argument of `$rankFusion` or `$scoreFusion`.
    Fusion,
    FusionInput,
    /// A document whose every value is a pipeline.
    NamedPipelines,
}

impl Role {
    /// `None` for a value that refers to no collection, whatever its keys are.
    fn find_child(self, key: &[u8]) -> Option<Role> {
        use Role::*;
        Some(match (self, key) {
            (Definition, b"viewOn") | (Lookup, b"from") | (Union, b"coll") => Reference,
            (Definition | Lookup | Union, b"pipeline") | (NamedPipelines, _) => Pipeline,
            (Pipeline, _) => Stage,
            (Stage, b"$lookup" | b"$graphLookup") => Lookup,
            (Stage, b"$unionWith") => Union,
            (Stage, b"$rankFusion" | b"$scoreFusion") => Fusion,
            (Fusion, b"input") => FusionInput,
            (Stage, b"$facet") | (FusionInput, b"pipelines") => NamedPipelines,
            _ => return None,
        })
    }
}

/// Replaces each collection name in `definition` with its result from `rename`. All other bytes stay.
pub(super) fn rename_references(
    definition: &RawDoc,
    rename: &dyn Fn(&str) -> Result<String, String>,
) -> Result<RawDoc, String> {
    let mut output = Builder::with_capacity(definition.as_bytes().len());
    write_fields(
        definition.as_bytes(),
        Role::Definition,
        0,
        rename,
        &mut output,
    )?;
    Ok(output.into())
}

fn write_fields(
    document: &[u8],
    parent: Role,
    depth: usize,
    rename: &dyn Fn(&str) -> Result<String, String>,
    output: &mut Builder,
) -> Result<(), String> {
    if depth > MAX_DEPTH {
        return Err(format!("its pipeline nests deeper than {MAX_DEPTH} levels"));
    }
    let mut fields = Fields::of(document);
    for field in fields.by_ref() {
        let is_nested = matches!(
            field.kind,
            ElementType::EmbeddedDocument | ElementType::Array
        );
        let name = field.text().and_then(|it| str::from_utf8(it).ok());
        match (parent.find_child(field.key), name) {
            (Some(Role::Reference | Role::Union), Some(name)) => {
                let renamed = rename(name)?;
                let len = renamed.len() as u32 + 1;
                let value = &[&len.to_le_bytes(), renamed.as_bytes(), &[0]].concat();
                output.field(Field { value, ..field });
            }
            (Some(role), _) if is_nested => {
                output.open(field.kind, field.key);
                write_fields(field.value, role, depth + 1, rename, output)?;
                output.close();
            }
            _ => output.field(field),
        }
    }
    (fields.rest() == [0]).ok_or_else(|| "its pipeline is malformed".into())
}
