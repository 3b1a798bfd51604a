package main

import (
	"os"
	"strings"
	"testing"
)

func Example() {
	main()
	// Output:
	// wrote 1
	// wrote 2
	// wrote 3
	// read 3
}

func TestReadmeShowsThisProgramInAtMost40Lines(t *testing.T) {
	read := func(path string) string {
		data, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return strings.ReplaceAll(string(data), "\r\n", "\n")
	}
	program := read("main.go")
	if n := strings.Count(program, "\n"); n > 40 {
		t.Errorf("main.go has %d lines", n)
	}
	if !strings.Contains(read("../../README.md"), "\n```go\n"+program+"```\n") {
		t.Error("README.md has no go block that is exactly examples/counter/main.go")
	}
}
