package cluster_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

var acceptLoss = host.ForceOptions{AcceptDataLoss: true}

func (f *fleet) awaitVoters(via rune, id shard.ID, names string) {
	f.Helper()
	f.until("the shard has its replicas", func() bool {
		time.Sleep(time.Second)
		status, err := f.hosts[via].Host().Shard(id).Status(f.ctx)
		return err == nil && status.Membership.Phase == shard.Stable && sameHosts(status.Membership.Voters, f.voters(names).Voters)
	})
}

func TestForcedShardsRegainTheirReplicas(t *testing.T) {
	withRooms(t, func(f *fleet) {
		f.start("abcde")
		f.say('a', "hall", "before")
		id := f.create('a', "hall")[0]
		for _, id := range []shard.ID{id, cluster.DirectoryID} {
			f.ok(f.hosts['a'].Move(f.ctx, f.voters("abc"), id)) // which pins it
			f.awaitVoters('a', id, "abc")
		}
		_, err := f.hosts['d'].Force(f.ctx, id, acceptLoss)
		f.is(err, shard.ErrInvalidChange)
		f.stop("ab")
		_, err = f.hosts['d'].Force(f.ctx, cluster.DirectoryID, host.ForceOptions{})
		f.is(err, shard.ErrDataLoss)
		for _, id := range []shard.ID{cluster.DirectoryID, id} {
			_, err = f.hosts['d'].Force(f.ctx, id, acceptLoss)
			f.ok(err)
		}
		f.awaitVoters('e', id, "cde")
		f.awaitVoters('e', cluster.DirectoryID, "cde")
		f.hear('e', "hall", "hall before")
		f.say('e', "new", "after")
	})
}

func TestADirectoryThatIsBehindIsNotForced(t *testing.T) {
	for missed, change := range map[string]func(f *fleet){
		"a name":   func(f *fleet) { f.say('a', "late", "hello") },
		"a policy": func(f *fleet) { f.ok(f.hosts['a'].SetBalance(f.ctx, true)) },
	} {
		t.Run(missed, func(t *testing.T) {
			withRooms(t, func(f *fleet) {
				f.startManual("d")
				f.stop("c")
				change(f)
				f.stop("ab")
				f.open("c")
				_, err := f.hosts['c'].Force(f.ctx, cluster.DirectoryID, acceptLoss)
				f.is(err, shard.ErrInvalidChange)
				if slices.ContainsFunc(f.hosts['c'].Host().Members(), func(m host.Member) bool { return m.Removed }) {
					f.Fatal("a refusal expelled a host")
				}
			})
		})
	}
}

func TestAParentIsForcedOnlyIfItsSurvivorHasTheSplit(t *testing.T) {
	for name, missed := range map[string]bool{"missed": true, "carried out": false} {
		t.Run(name, func(t *testing.T) {
			withApplication(t, func(f *fleet) {
				f.startManual("def")
				f.ok(f.hosts['a'].Move(f.ctx, f.voters("def"), cluster.DirectoryID, 2))
				f.word('a', 1, "apple", "grape")
				if missed {
					f.stop("c")
				}
				child, err := f.hosts['a'].Keys("words").Split(f.ctx, "g")
				f.ok(err)
				f.ok(f.hosts['a'].Move(f.ctx, f.voters("def"), child))
				f.word('a', 2, "apple", "grape")
				time.Sleep(time.Second)
				if f.stop("ab"); missed {
					f.open("c")
				}
				if _, err = f.hosts['d'].Force(f.ctx, 1, acceptLoss); missed {
					f.is(err, shard.ErrInvalidChange)
					if !strings.Contains(err.Error(), "missed a split") {
						f.Fatal(err)
					}
					return
				}
				f.ok(err)
				f.word('d', 3, "apple", "grape")
			})
		})
	}
}
