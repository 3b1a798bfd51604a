package pebbledb

import (
	"log/slog"
	"slices"
	"testing"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"
)

func testConfig(fs vfs.FS) Config {
	return Config{Name: "database", FS: fs, Logger: slog.New(slog.DiscardHandler), Layout: Layout{
		Regions:     []Region{{KeyRange: KeyRange{"a", "z"}}},
		Counter:     func([]byte) (int, bool) { return 0, true },
		LastCounter: func(KeyRange) int { return 0 },
	}}
}

func TestALargeRegionIsCompactedInPiecesThatCoverIt(t *testing.T) {
	var tables []pebble.SSTableInfo
	for _, first := range []string{"h", "a", "d", "b", "f", "f", "f", "z", "g"} {
		var table pebble.SSTableInfo
		table.Smallest.UserKey, table.Size = []byte(first), maxRewriteBytes/2
		tables = append(tables, table)
	}
	want := []KeyRange{{"c", "d"}, {"d", "f"}, {"f", "g"}, {"g", "x"}}
	if got := cutAtTables(KeyRange{"c", "x"}, tables); !slices.Equal(got, want) {
		t.Errorf("the pieces are %q, want %q", got, want)
	}
}
