package textfile_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/rafthost/raft-host/internal/base/textfile"
)

func TestSavedFormsReadAlike(t *testing.T) {
	for _, saved := range []string{"a\n\nb\n", "\uFEFFa\r\n\r\nb\r\n", "a\r\rb\r", "\xff\xfea\x00\n\x00\n\x00b\x00\n\x00"} {
		file := filepath.Join(t.TempDir(), "file")
		if err := os.WriteFile(file, []byte(saved), 0o600); err != nil {
			t.Fatal(err)
		}
		if text, err := textfile.Read(file, 100); text != "a\n\nb\n" {
			t.Errorf("Read of %q: %q, %v", saved, text, err)
		}
		if _, err := textfile.Read(file, 4); err == nil {
			t.Errorf("%q passed a limit of 4 bytes", saved)
		}
		var lines []string
		for line, err := range textfile.Lines(iotest.OneByteReader(strings.NewReader(saved)), 2) {
			if lines = append(lines, string(line)); err != nil {
				t.Error(err)
			}
		}
		if !slices.Equal(lines, []string{"a\n", "\n", "b\n"}) {
			t.Errorf("lines of %q: %q", saved, lines)
		}
	}
}

func TestLinesRefusesALongLine(t *testing.T) {
	var last error
	for _, last = range textfile.Lines(strings.NewReader("a\n"+strings.Repeat("b", 10_001)), 10_000) {
	}
	if last == nil {
		t.Error("no error")
	}
}
