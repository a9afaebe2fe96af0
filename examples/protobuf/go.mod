module github.com/msgflux-go/msgflux/examples/protobuf

go 1.26.0

require google.golang.org/protobuf v1.36.12
