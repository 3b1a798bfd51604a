package host

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"sync"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/shard"
)

// Status returns the leader's view of the shard. It does not wake it.
func (s Shard) Status(ctx context.Context) (shard.Status, error) {
	b, err := s.result(ctx, codec.OpStatus, nil, nil)
	if err != nil {
		return shard.Status{}, err
	}
	return codec.DecodeStatus(b)
}

// TransferLeadership makes a voter the leader, and returns once it is.
func (s Shard) TransferLeadership(ctx context.Context, to shard.HostID) error {
	if err := s.checkHosts(ctx, to); err != nil {
		return err
	}
	_, err := s.do(ctx, codec.OpTransfer, nil, &engine.Detail{Index: uint64(to)})
	return s.host.withNames(err)
}

func (s Shard) checkHosts(ctx context.Context, hosts ...shard.HostID) error {
	if err := s.host.Ready(ctx); err != nil {
		return err
	}
	roster := s.host.awaitRoster(ctx, hosts)
	for _, id := range hosts {
		if !roster[id] {
			return s.host.withNames(fmt.Errorf("shard %d: %w %v", s.id, shard.ErrUnknownHost, id))
		}
	}
	return nil
}

// A Checksum is the hash of one replica's snapshot at one log index.
type Checksum struct {
	// Host is the member's host.
	Host shard.HostID
	// Index is the log index, which is the same for every member.
	Index uint64
	// Sum is the SHA-256 hash, unless Err is set.
	Sum [sha256.Size]byte
	// Err says why the member gave no hash.
	Err error
}

// Checksums has every member hash its state at one and the same index. Replicas
// whose hashes differ have diverged.
func (s Shard) Checksums(ctx context.Context) ([]Checksum, error) {
	p, err := s.do(ctx, codec.OpChecksum, nil, nil)
	if err != nil {
		return nil, err
	}
	status, err := s.Status(ctx)
	if err != nil {
		return nil, err
	}
	sums := make([]Checksum, len(status.Members))
	var wg sync.WaitGroup
	for i, m := range status.Members {
		c := &sums[i]
		c.Host, c.Index = m.Host, p.Index()
		if !m.Reachable {
			c.Err = errors.New("the replica is unreachable")
			continue
		}
		wg.Go(func() {
			var sum []byte
			sum, c.Err = s.result(ctx, codec.OpChecksumAt, nil, &engine.Detail{Index: c.Index, At: c.Host})
			copy(c.Sum[:], sum)
		})
	}
	wg.Wait()
	return sums, nil
}
