package pebbledb

import (
	"crypto/rand"
	"errors"
	"log/slog"
	"slices"
	"testing"
	"time"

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

func TestADeletedRangeIsCountedAgainAfterARestart(t *testing.T) {
	cfg := testConfig(vfs.NewMem())
	counted := make(chan struct{})
	cfg.Tune = func(o *pebble.Options) { o.DisableAutomaticCompactions = true }
	db, err := Open("db", cfg)
	if err != nil {
		t.Fatal(err)
	}
	value := make([]byte, 1<<20)
	_, _ = rand.Read(value) // it never fails
	if err := errors.Join(
		db.Pebble.Set([]byte("k"), value, pebble.NoSync), db.Pebble.Compact(t.Context(), []byte("a"), []byte("z"), false),
		db.Pebble.DeleteRange([]byte("b"), []byte("y"), pebble.NoSync), db.Close(),
	); err != nil {
		t.Fatal(err)
	}

	// Pebble is held between its announcement of the statistics and its storing of them, so that
	// a count which does not wait for them ends first. One that waits passes after any delay.
	cfg.Tune = func(o *pebble.Options) {
		announce := o.EventListener.TableStatsLoaded
		o.DisableAutomaticCompactions, o.EventListener.TableStatsLoaded = true, func(info pebble.TableStatsInfo) {
			announce(info)
			select {
			case <-counted:
			case <-time.After(200 * time.Millisecond):
			}
		}
	}
	if db, err = Open("db", cfg); err != nil {
		t.Fatal(err)
	}
	<-db.Counted()
	close(counted)
	if garbage, _ := db.compactor.garbage.in(cfg.Layout.Regions[0]); garbage < uint64(len(value)) {
		t.Errorf("%d bytes of garbage were counted, want at least %d", garbage, len(value))
	}
	if err := db.Close(); err != nil {
		t.Error(err)
	}
}

// A host outlives a panic of its application, whose code decodes the values that are read.
func TestAPanicDuringAReadLeavesNothingOpen(t *testing.T) {
	for name, read := range map[string]func(pebble.Reader){
		"LookUp":  func(r pebble.Reader) { _, _ = LookUp(r, []byte("k"), func([]byte) error { panic("decoding") }) },
		"Iterate": func(r pebble.Reader) { _ = Iterate(r, nil, func(*pebble.Iterator) error { panic("decoding") }) },
	} {
		db, err := Open("db", testConfig(vfs.NewMem()))
		if err == nil {
			err = db.Pebble.Set([]byte("k"), []byte("v"), pebble.NoSync)
		}
		if err != nil {
			t.Fatal(err)
		}
		func() {
			defer func() {
				if recover() == nil {
					t.Errorf("%s hid the panic", name)
				}
			}()
			read(db.Pebble)
		}()
		if err := db.Close(); err != nil {
			t.Errorf("closing after a panic in %s: %.40v", name, err)
		}
	}
}
