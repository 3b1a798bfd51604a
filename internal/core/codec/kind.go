package codec

import (
	"bytes"

	"github.com/rafthost/raft-host/shard"
)

// StatusOfAnyReplica is the Index of an OpStatus that a follower may answer. A host at
// level 1 may ignore it.
const StatusOfAnyReplica = 1

// KindQuery is a query that asks which shard.Kind a replica runs. A replica that
// knows answers with EncodeKindNames. Any other, as those of the first release do,
// passes it to its state machine. Its first byte is not MessagePack, so a typed one
// rejects it as undecodable.
const KindQuery = "\xc1which kind is this?"

const kindNamesPrefix = "\xc1the kinds are:"

// EncodeKindNames answers a KindQuery.
func EncodeKindNames(names []string) []byte {
	b := []byte(kindNamesPrefix)
	for _, name := range names {
		b = AppendSized(b, []byte(name))
	}
	return b
}

// DecodeKindNames reads any answer to a KindQuery. The state machine may be a typed
// one although there are no names.
func DecodeKindNames(answer []byte) (names []string, typed bool) {
	list, named := bytes.CutPrefix(answer, []byte(kindNamesPrefix))
	for c := NewCursor(list); named && c.More(); {
		names = append(names, string(c.Bytes()))
	}
	return names, named || bytes.Contains(answer, []byte(shard.ErrUndecodable))
}
