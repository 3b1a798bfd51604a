package mesh

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"path/filepath"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
	"github.com/rafthost/raft-host/shard"
)

// The identity file, with big-endian numbers:
//
//	| "RAFTHOST" 8 | format 4 | meshpb.Identity ... | CRC-32C of all before 4 |
//
// Every format keeps this envelope, so that a newer file is told from a
// damaged one. The format is the level that the host has promised, which is
// what makes an older binary refuse the directory.
const (
	identityName   = "identity"
	identityMagic  = "RAFTHOST"
	identityFormat = level.Max
)

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)

	errNewerFormat = errors.New("written by a newer release")
)

func (c Config) identityPath() string { return filepath.Join(c.Dir, identityName) }

// boot loads or makes the host's state, and stores it under a new epoch. It also
// returns the host's record from its last run, which is zero in a new directory.
func boot(cfg Config) (st *state, former record, err error) {
	st, err = load(cfg)
	if errors.Is(err, fs.ErrNotExist) {
		st = &state{id: shard.HostID(random()), agreed: level.Oldest, members: map[shard.HostID]record{}}
	} else if err != nil {
		return nil, former, err
	}
	if st.cluster == 0 {
		if err := cfg.checkEntry(); err != nil {
			return nil, former, err
		}
	}
	former = st.self()
	self := former
	self.supports, self.release, self.promised = cfg.Supports, cfg.Release, self.promised.Max(level.Oldest)
	if !self.supports.Covers(self.promised) {
		return nil, former, fmt.Errorf("%s needs %v, and this program supports only %v: a host cannot go back once its cluster was founded or upgraded that far",
			cfg.Dir, self.promised, self.supports)
	}
	self.id, self.name, self.labels = st.id, cfg.Name, cfg.Labels
	self.epoch, self.boot = self.epoch+1, random()
	if self.addr, err = cfg.address(self.addr); err != nil {
		return nil, former, err
	}
	st.put(self)
	if err := cfg.FS.MkdirAll(cfg.Dir); err != nil {
		return nil, former, fmt.Errorf("making the data directory: %w", err)
	}
	return st, former, store(cfg, st)
}

// random never returns zero.
func random() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // it never fails
	return max(binary.BigEndian.Uint64(b[:]), 1)
}

// load takes any host's file if cfg has no name.
func load(cfg Config) (*state, error) {
	path := cfg.identityPath()
	data, err := vfs.ReadFile(cfg.FS, path)
	if err != nil {
		return nil, fmt.Errorf("reading the identity file: %w", err)
	}
	st, err := decodeIdentity(data)
	switch {
	case errors.Is(err, errNewerFormat):
		return nil, fmt.Errorf("identity file %s was %w: run that release", path, err)
	case err != nil:
		return nil, fmt.Errorf("identity file %s is damaged (%w): move %s aside, and join the cluster again from an empty directory", path, err, cfg.Dir)
	case cfg.Name != "" && st.self().name != cfg.Name:
		return nil, fmt.Errorf("%s belongs to host %q, not %q: use that name, or another directory", cfg.Dir, st.self().name, cfg.Name)
	}
	return st, nil
}

func store(cfg Config, st *state) error {
	data, err := encodeIdentity(st)
	if err == nil {
		err = vfs.WriteAtomic(cfg.FS, cfg.identityPath(), data)
	}
	if err != nil {
		return fmt.Errorf("storing identity file %s: %w", cfg.identityPath(), err)
	}
	return nil
}

func encodeIdentity(st *state) ([]byte, error) {
	b := binary.BigEndian.AppendUint32([]byte(identityMagic), max(st.self().promised.Level, level.First))
	b, err := proto.MarshalOptions{}.MarshalAppend(b, &meshpb.Identity{
		Id: uint64(st.id), Cluster: st.cluster, Founders: st.founders, Established: st.established, Members: st.since(0),
		Agreed: encodeVersions(st.agreed),
	})
	return binary.BigEndian.AppendUint32(b, crc32.Checksum(b, castagnoli)), err
}

func decodeIdentity(data []byte) (*state, error) {
	const bodyStart = len(identityMagic) + 4
	end := len(data) - crc32.Size
	if end < bodyStart || !bytes.HasPrefix(data, []byte(identityMagic)) {
		return nil, errors.New("its header is missing")
	}
	if crc32.Checksum(data[:end], castagnoli) != binary.BigEndian.Uint32(data[end:]) {
		return nil, errors.New("its checksum is wrong")
	}
	if format := binary.BigEndian.Uint32(data[len(identityMagic):]); format > identityFormat {
		return nil, fmt.Errorf("%w, in format %d; this one reads up to format %d", errNewerFormat, format, identityFormat)
	}
	var body meshpb.Identity
	if err := proto.Unmarshal(data[bodyStart:end], &body); err != nil {
		return nil, err
	}
	records, err := decodeRecords(body.GetMembers())
	if err != nil {
		return nil, err
	}
	st := &state{
		id: shard.HostID(body.GetId()), cluster: body.GetCluster(), founders: body.GetFounders(),
		established: body.GetEstablished(), agreed: versionsOf(body.GetAgreed()), members: make(map[shard.HostID]record, len(records)),
	}
	for _, r := range records {
		st.put(r)
	}
	if st.self().id == 0 {
		return nil, errors.New("it lacks the host's own record")
	}
	return st, nil
}
