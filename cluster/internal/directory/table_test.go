package directory

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
)

// Few names are used again and again under two kinds, so that the indexes hold many places of
// entries that were replaced, and are rebuilt often.
func TestATableAgreesWithAMap(t *testing.T) {
	type key struct{ kind, name string }
	table, ids, random := newTable(), map[key]uint64{}, rand.New(rand.NewPCG(1, 2))
	for version := uint64(1); version <= 5000; version++ {
		k := key{fmt.Sprint("kind", random.IntN(2)), fmt.Sprint(random.IntN(100))}
		id := ids[k]
		if r := table.byName(k.kind, k.name); r.GetId() != id || id != 0 && table.byID(id).GetVersion() != r.Version {
			t.Fatalf("at version %d, %v leads to %v; want shard %d", version, k, r, id)
		}
		r := &directorypb.Record{Id: id, Version: version, Kind: k.kind, Name: k.name, State: Ready}
		switch {
		case id == 0:
			r.Id, r.State, ids[k] = version, Creating, version
		case random.IntN(2) == 0:
			r.State = Abandoned
			delete(ids, k)
		}
		if table.put(r); table.named != len(ids) {
			t.Fatalf("at version %d the table counts %d names, want %d", version, table.named, len(ids))
		}
	}
}
