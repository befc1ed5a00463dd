module oplog-spool/bindings/go

go 1.21
