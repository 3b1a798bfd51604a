package kv

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// markerWatch keeps some of the disks that a power cut could leave just after Pebble
// has created the file that names its manifest.
type markerWatch struct {
	*vfs.MemFS
	crashed []*vfs.MemFS
}

func (w *markerWatch) Create(name string, c vfs.DiskWriteCategory) (vfs.File, error) {
	f, err := w.MemFS.Create(name, c)
	if strings.Contains(name, "marker.manifest") {
		for seed := range uint64(24) {
			w.crashed = append(w.crashed, w.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: 50, RNG: rand.New(rand.NewPCG(seed, 0))}))
		}
	}
	return f, err
}

func TestAPowerCutWhileTheManifestIsReplacedLeavesAStoreThatOpens(t *testing.T) {
	watch := &markerWatch{MemFS: vfs.NewCrashableMem()}
	for range 2 {
		db := testDB(t, watch)
		r := openReplica(t, db, 1, allSlots)
		r.do(put("key", "value"))
		r.commit()
		must(t, db.Close())
	}
	if len(watch.crashed) == 0 {
		t.Fatal("Pebble made no marker")
	}
	for _, disk := range watch.crashed {
		must(t, testDB(t, disk).Close())
	}
}
