package pebbledb

import (
	"log/slog"

	"github.com/cockroachdb/pebble/v2/vfs"
)

func testConfig(fs vfs.FS) Config {
	return Config{Name: "database", FS: fs, Logger: slog.New(slog.DiscardHandler), Layout: Layout{
		Regions:     []Region{{KeyRange: KeyRange{"a", "z"}}},
		Counter:     func([]byte) (int, bool) { return 0, true },
		LastCounter: func(KeyRange) int { return 0 },
	}}
}
