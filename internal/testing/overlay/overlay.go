// Package overlay plants a bug in production code, through `go test -overlay` and
// never on disk, to show that a simulator catches it.
package overlay

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// Edits has the new contents of some files, by their absolute paths.
type Edits map[string]string

// Replace changes a text that must be in the file exactly once.
func (e Edits) Replace(t *testing.T, file, right, wrong string) {
	t.Helper()
	path, err := filepath.Abs(file)
	if err != nil {
		t.Fatal(err)
	}
	if _, edited := e[path]; !edited {
		source, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		e[path] = string(source)
	}
	if n := strings.Count(e[path], right); n != 1 {
		t.Fatalf("%s has %q %d times", file, right, n)
	}
	e[path] = strings.Replace(e[path], right, wrong, 1)
}

// Build builds the calling package's tests with the edits, and returns the program.
func (e Edits) Build(t *testing.T) string {
	t.Helper()
	write := func(data []byte) string {
		name := filepath.Join(t.TempDir(), "planted")
		if err := os.WriteFile(name, data, 0o600); err != nil {
			t.Fatal(err)
		}
		return name
	}
	replace := make(map[string]string)
	for path, source := range e {
		replace[path] = write([]byte(source))
	}
	overlay, err := json.Marshal(map[string]map[string]string{"Replace": replace})
	if err != nil {
		t.Fatal(err)
	}
	program := filepath.Join(t.TempDir(), "sim.exe")
	if output, err := exec.CommandContext(t.Context(), "go", "test", "-overlay", write(overlay), "-vet=off", "-c", "-o", program).CombinedOutput(); err != nil {
		t.Fatalf("%v:\n%s", err, output)
	}
	return program
}

// RequireViolation runs the program's TestSeeds until a seed fails, which must be with
// a violation that the regular expression check matches.
func RequireViolation(t *testing.T, simulator, check string, flags ...string) {
	t.Helper()
	// The exit status says less than the output does.
	output, _ := exec.CommandContext(t.Context(), simulator, append(flags, "-test.run", "TestSeeds")...).CombinedOutput()
	caught := regexp.MustCompile(`seed \d+: violation .*` + check + `.*`).Find(output)
	if caught == nil || bytes.Contains(caught, []byte("panic")) {
		t.Fatalf("no check caught it:\n%s", output)
	}
	t.Logf("%.300s", caught)
}
