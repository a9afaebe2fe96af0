package main

func Example() {
	main()
	// Output:
	// protobuf: *structpb.Value_NumberValue 42
	// protobuf: *structpb.Value_StringValue tea
	// JSON: hello
}
