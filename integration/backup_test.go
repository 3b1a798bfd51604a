package integration

import (
	"crypto/sha256"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
)

var backupKeys = flag.Int("backup.keys", 5000, "keys of 256 bytes in the backup that is restored")

// Neither bound depends on the number of keys. A million make a backup of 270 MiB.
const commandMiB, restoringHostMiB = 100, 768

// fillForBackup stores keys under "data/", a tenth of them with an expiry.
func fillForBackup(t *testing.T, kv *client.Client) {
	const perTxn = 100
	var g errgroup.Group
	g.SetLimit(8)
	for first := 0; first < *backupKeys; first += perTxn {
		g.Go(func() error {
			var txn ops.Txn
			random := rand.NewChaCha8(sha256.Sum256(fmt.Append(nil, first)))
			for i := first; i < min(first+perTxn, *backupKeys); i++ {
				o := ops.Op{Kind: ops.Put, Key: fmt.Appendf(nil, "data/{%d}\xff%d", first, i), Value: make([]byte, 256)}
				_, _ = random.Read(o.Value)
				if i%10 == 0 {
					o.Expiry = ops.After(24 * time.Hour)
				}
				txn.Ops = append(txn.Ops, o)
			}
			_, err := kv.Do(t.Context(), txn)
			return err
		})
	}
	if err := g.Wait(); err != nil {
		t.Fatal(err)
	}
}

// digestOfData hashes those keys, with their values, versions and expiries.
func digestOfData(t *testing.T, kv *client.Client) string {
	sum, keys := sha256.New(), 0
	for e, err := range kv.Entries(t.Context(), ops.Scan{Prefix: []byte("data/"), Limit: ops.MaxPageEntries}) {
		if err != nil {
			t.Fatal(err)
		}
		fmt.Fprintf(sum, "%d %d %s %s", e.Version, e.Expires, e.Key, e.Value)
		keys++
	}
	if keys != *backupKeys {
		t.Fatalf("there are %d keys, want %d", keys, *backupKeys)
	}
	return fmt.Sprintf("%x", sum.Sum(nil))
}

func runInBoundedMemory(t *testing.T, c *harness.Cluster, args ...string) {
	t.Helper()
	p, peak := harness.Spawn(t, args[0], c.CommandEnv(), args...), 0
	for ; p.Running(); time.Sleep(10 * time.Millisecond) {
		peak = max(peak, p.PeakMiB())
	}
	t.Logf("with at most %d MiB: %s", peak, p.Output())
	if status := p.Wait(); status != 0 || peak > commandMiB {
		t.Fatalf("%s ended with status %d, and took %d MiB", args[0], status, peak)
	}
}

func TestABackupRestoresIdenticallyIntoAnotherSize(t *testing.T) {
	t.Parallel()
	dir := filepath.Join(t.TempDir(), "backup")
	source := harness.New(t, "tcp", "--shards", "3")
	source.Found("a", "b", "c")
	kv := source.Client()
	fillForBackup(t, kv)
	want := digestOfData(t, kv)

	// The backup is taken under load, after a split, and with a host down.
	counters := harness.StartCounters(t, kv, 8, 1)
	source.Must("shard", "split", "2")
	source.Host("a").Kill()
	counters.AwaitProgress(3)
	before := counters.Acked()
	runInBoundedMemory(t, source, "backup", dir)
	counters.Stop()
	shell{t, source.CommandEnv()}.ends(1, "the cluster is not empty", "", "restore", dir)
	source.Host("b").Kill()
	source.Host("c").Kill()

	target := harness.New(t, "tcp", "--shards", "7")
	target.Found("x", "y")
	sh := shell{t, target.CommandEnv()}
	last := filepath.Join(dir, "slot-10922.dump")
	if err := os.Rename(last, last+".away"); err != nil {
		t.Fatal(err)
	}
	sh.ends(1, "nothing was loaded", "", "restore", dir)
	sh.prints("", "", "scan")
	if err := os.Rename(last+".away", last); err != nil {
		t.Fatal(err)
	}
	shell{t, nil}.ends(0, "from 4 shards", "", "restore", dir, "--check")
	runInBoundedMemory(t, target, "restore", dir)
	for _, h := range target.Hosts {
		t.Logf("host %s took at most %d MiB", h.Name, h.PeakMiB())
		if h.PeakMiB() > restoringHostMiB {
			t.Errorf("that is over %d MiB", restoringHostMiB)
		}
	}

	kv = target.Client()
	if got := digestOfData(t, kv); got != want {
		t.Errorf("the restored keys hash to %s, want %s", got, want)
	}
	for i, most := range counters.Acked() {
		e, err := kv.Get(t.Context(), harness.CounterKey(i))
		if n, _ := strconv.ParseInt(string(e.Value), 10, 64); err != nil || n < before[i] || n > most {
			t.Errorf("counter %d is %d, want %d to %d: %v", i, n, before[i], most, err)
		}
	}
	key := string(harness.CounterKey(0))
	sh.prints("", "", "put", key, "newer")
	sh.ends(1, "no interrupted restore", "", "restore", dir, "--resume")
	sh.prints("newer", "", "get", key)
	target.Must("verify")
}
