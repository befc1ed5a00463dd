//! Passing on what a deserialiser finds, with each payload document as a sequence of `u8`.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use serde::Deserialize;
use serde::de::value::SeqDeserializer;
use serde::de::{
    self, DeserializeSeed, Deserializer, EnumAccess, IntoDeserializer, MapAccess, SeqAccess,
    VariantAccess, Visitor,
};

use super::stack::StackLimit;
use crate::format::{document, payload};

/// The state of decoding one record.
pub(super) struct Context<'a> {
    pub record: &'a [u8],
    pub stack_limit: StackLimit,
}

impl Context<'_> {
    /// Whether `first_key`, which borrows from the record, is that of an exact payload document.
    fn is_payload(&self, first_key: &str) -> bool {
        // The document's length and the field's type precede the key.
        const KEY_OFFSET: usize = 5;
        let find_payload = || {
            let key_start = first_key
                .as_ptr()
                .addr()
                .checked_sub(self.record.as_ptr().addr())?;
            let rest = self.record.get(key_start.checked_sub(KEY_OFFSET)?..)?;
            payload::unwrap(document::split(rest).next()?)
        };
        first_key == payload::KEY && find_payload().is_some()
    }
}

/// Wraps a deserialiser, a visitor or any of their parts, and wraps all that passes through.
pub(super) struct Unpacking<'a, X>(pub X, pub &'a Context<'a>);

type Name = &'static str;
type Names = &'static [&'static str];

macro_rules! wrap_visitor {
    ($($method:ident($($argument:ident: $type:ty),*);)*) => {$(
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value, Self::Error> {
            self.0.$method($($argument,)* Unpacking(visitor, self.1))
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Unpacking<'_, D> {
    type Error = D::Error;

    wrap_visitor! {
        deserialize_any(); deserialize_bool(); deserialize_char();
        deserialize_i8(); deserialize_i16(); deserialize_i32(); deserialize_i64(); deserialize_i128();
        deserialize_u8(); deserialize_u16(); deserialize_u32(); deserialize_u64(); deserialize_u128();
        deserialize_f32(); deserialize_f64(); deserialize_str(); deserialize_string();
        deserialize_bytes(); deserialize_byte_buf(); deserialize_option(); deserialize_unit();
        deserialize_seq(); deserialize_map(); deserialize_identifier();
        deserialize_unit_struct(name: Name); deserialize_newtype_struct(name: Name);
        deserialize_tuple(len: usize); deserialize_tuple_struct(name: Name, len: usize);
        deserialize_struct(name: Name, fields: Names); deserialize_enum(name: Name, variants: Names);
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        // Skipping recurses too, and only a wrapped visitor checks the stack.
        if StackLimit::IS_ENFORCED {
            return self.0.deserialize_ignored_any(Unpacking(visitor, self.1));
        }
        self.0.deserialize_ignored_any(visitor)
    }

    fn is_human_readable(&self) -> bool {
        self.0.is_human_readable()
    }
}

macro_rules! pass_on {
    ($($method:ident($($argument:ident: $type:ty)?);)*) => {$(
        fn $method<E: de::Error>(self, $($argument: $type)?) -> Result<V::Value, E> {
            self.0.$method($($argument)?)
        }
    )*};
}

macro_rules! wrap_part {
    ($($method:ident($part:ident);)*) => {$(
        fn $method<P: $part<'de>>(self, part: P) -> Result<V::Value, P::Error> {
            self.0.$method(Unpacking(part, self.1))
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Unpacking<'_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    pass_on! {
        visit_bool(value: bool); visit_char(value: char); visit_none(); visit_unit();
        visit_i8(value: i8); visit_i16(value: i16); visit_i32(value: i32); visit_i64(value: i64);
        visit_u8(value: u8); visit_u16(value: u16); visit_u32(value: u32); visit_u64(value: u64);
        visit_i128(value: i128); visit_u128(value: u128); visit_f32(value: f32); visit_f64(value: f64);
        visit_str(value: &str); visit_borrowed_str(value: &'de str); visit_string(value: String);
        visit_bytes(value: &[u8]); visit_borrowed_bytes(value: &'de [u8]); visit_byte_buf(value: Vec<u8>);
    }

    wrap_part! {
        visit_some(Deserializer); visit_newtype_struct(Deserializer);
        visit_seq(SeqAccess); visit_enum(EnumAccess);
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<V::Value, M::Error> {
        let first = map.next_key::<KeyText<'de>>()?.map(|key| key.0);
        if !first.as_deref().is_some_and(|key| self.1.is_payload(key)) {
            let (first, context) = (Some(first), self.1);
            return self.0.visit_map(Fields {
                first,
                map,
                context,
            });
        }
        let bytes: &[u8] = map.next_value()?;
        SeqDeserializer::new(bytes.iter().copied()).deserialize_any(self.0)
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Unpacking<'_, S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<S::Value, D::Error> {
        let Unpacking(seed, context) = self;
        context
            .stack_limit
            .run_level(|| seed.deserialize(Unpacking(deserializer, context)))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Unpacking<'_, A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.0.next_element_seed(Unpacking(seed, self.1))
    }
}

impl<'a, 'de, A: EnumAccess<'de>> EnumAccess<'de> for Unpacking<'a, A> {
    type Error = A::Error;
    type Variant = Unpacking<'a, A::Variant>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), A::Error> {
        let (name, variant) = self.0.variant_seed(seed)?;
        Ok((name, Unpacking(variant, self.1)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Unpacking<'_, A> {
    type Error = A::Error;

    wrap_visitor! { tuple_variant(len: usize); struct_variant(fields: Names); }

    fn unit_variant(self) -> Result<(), A::Error> {
        self.0.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.0.newtype_variant_seed(Unpacking(seed, self.1))
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct KeyText<'a>(#[serde(borrow)] Cow<'a, str>);

/// A document whose first key, or its end, has been read already.
struct Fields<'a, 'de, M> {
    context: &'a Context<'a>,
    first: Option<Option<Cow<'de, str>>>,
    map: M,
}

impl<'de, M: MapAccess<'de>> MapAccess<'de> for Fields<'_, 'de, M> {
    type Error = M::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, M::Error> {
        match self.first.take() {
            Some(Some(key)) => seed.deserialize(Key(key, PhantomData)).map(Some),
            Some(None) => Ok(None),
            None => self.map.next_key_seed(seed),
        }
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, M::Error> {
        self.map.next_value_seed(Unpacking(seed, self.context))
    }
}

/// Unlike serde's own deserialisers of text, this can give a newtype, which raw BSON types ask for.
struct Key<'de, E>(Cow<'de, str>, PhantomData<E>);

impl<'de, E: de::Error> Deserializer<'de> for Key<'de, E> {
    type Error = E;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, E> {
        match self.0 {
            Cow::Borrowed(key) => visitor.visit_borrowed_str(key),
            Cow::Owned(key) => visitor.visit_string(key),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: Name,
        visitor: V,
    ) -> Result<V::Value, E> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: Name,
        _: Names,
        visitor: V,
    ) -> Result<V::Value, E> {
        visitor.visit_enum(self.0.into_deserializer())
    }

    serde::forward_to_deserialize_any! {
        bool char i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 str string bytes byte_buf option unit
        unit_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}
