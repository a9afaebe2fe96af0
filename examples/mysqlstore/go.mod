module github.com/msgflux-go/msgflux/examples/mysqlstore

go 1.26.0

require github.com/go-sql-driver/mysql v1.11.0

require filippo.io/edwards25519 v1.2.0 // indirect
