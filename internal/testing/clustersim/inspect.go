package clustersim

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// inspect reads a closed host's files, by the formats in docs/store.md and
// docs/formats.md. They must hold nothing of a deleted key or of a replica that has left.
func (n *node) inspect(end endState) error {
	held := slices.DeleteFunc(slices.Clone(end.shards), func(s cluster.ShardStatus) bool {
		return !slices.Contains(membersOf(s.Status.Membership), n.id)
	})
	images, err := n.disk.List(filepath.Join(n.dir, "snapshots"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, name := range images {
		number, _, _ := strings.Cut(name, "-")
		if id, _ := strconv.ParseUint(number, 10, 64); !holdsShard(held, shard.ID(id)) && !strings.HasSuffix(name, ".removed") {
			return fmt.Errorf("the snapshot %s is left", name)
		}
	}
	options := &pebble.Options{ReadOnly: true, DisableTableStats: true, Logger: silent{}}
	n.disk.ConfigurePebble(options)
	db, err := pebble.Open(filepath.Join(n.dir, storeDir), options)
	if err != nil {
		return err
	}
	defer db.Close()
	it, err := db.NewIter(nil)
	if err != nil {
		return err
	}
	defer it.Close()
	for ok := it.First(); ok; ok = it.Next() {
		if why := end.excess(held, it.Key(), it.Value()); why != "" {
			return fmt.Errorf("the store has %q, %s", it.Key(), why)
		}
	}
	return it.Error()
}

// excess says why a pair should not be in the store, or returns "".
func (end endState) excess(held []cluster.ShardStatus, key, value []byte) string {
	switch key[0] {
	case 'h', 's', 't', 'y', 'z':
		if id := shard.ID(binary.BigEndian.Uint64(key[1:])); !holdsShard(held, id) && id <= end.lastMade {
			return "of a shard that is not here"
		} else if key[0] == 't' && key[9] == 'r' && end.swept {
			return "of a transaction that ended long ago"
		}
	case 'd', 'w', 'x':
		slot := ops.SlotKey(int(binary.BigEndian.Uint16(key[1:])))
		if !slices.ContainsFunc(held, func(s cluster.ShardStatus) bool {
			return s.Kind == kv.Kind && s.Range.Contains(slot)
		}) {
			return "of a slot that is not here"
		}
	}
	if key[0] != 'd' || slices.ContainsFunc(end.entries, func(e ops.Entry) bool { return string(e.Key) == string(key[3:]) }) {
		return ""
	}
	_, versionBytes := binary.Uvarint(value)
	if expires, _ := binary.Uvarint(value[versionBytes:]); expires == 0 {
		return "which was deleted"
	} else if end.swept {
		return "which expired long ago"
	}
	return ""
}

func holdsShard(held []cluster.ShardStatus, id shard.ID) bool {
	return slices.ContainsFunc(held, func(s cluster.ShardStatus) bool { return s.Range.Shard == id })
}

type silent struct{}

func (silent) Infof(string, ...any)              {}
func (silent) Errorf(string, ...any)             {}
func (silent) Fatalf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }
