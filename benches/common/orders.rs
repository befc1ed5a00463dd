//! Generated orders, as the data of a source.

use fastrand::Rng;
use oplog_spool::bson::oid::ObjectId;
use oplog_spool::bson::{Bson, DateTime, Document, doc};

use crate::server::{Server, block_on};

pub fn generate_order(rng: &mut Rng) -> Document {
    let mut text = |len| String::from_iter((0..len).map(|_| rng.lowercase()));
    let (customer, street, note) = (text(12), text(24), text(80));
    let item = |_| doc! { "sku": rng.i32(..), "count": rng.i32(1..9), "price": rng.f64() };
    let items = Vec::from_iter((0..4).map(item));
    let address = doc! { "street": street, "zip": rng.i32(0..99_999) };
    doc! { "_id": ObjectId::new(), "at": DateTime::now(), "customer": customer, "address": address, "items": items, "note": note }
}

/// Fills the collections `orders0` and so on.
pub fn insert_orders(source: &Server, collection_count: usize, megabytes: usize) {
    let mut rng = Rng::with_seed(1);
    let count =
        megabytes * 1_000_000 / generate_order(&mut rng).to_vec().unwrap().len() / collection_count;
    for index in 0..collection_count {
        for offset in (0..count).step_by(20_000) {
            let orders = (offset..count.min(offset + 20_000)).map(|_| generate_order(&mut rng));
            block_on(
                source
                    .collection(&format!("orders{index}"))
                    .insert_many(orders),
            )
            .unwrap();
        }
    }
    source.run_admin_command(doc! { "fsync": 1 });
}

pub fn get_db_hash(server: &Server) -> Bson {
    server
        .run_command("shop", doc! { "dbHash": 1 })
        .remove("md5")
        .unwrap()
}
