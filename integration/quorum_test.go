package integration

import (
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
)

func TestCommandsSayWhichHostsAQuorumLacks(t *testing.T) {
	t.Parallel()
	c := harness.New(t, "tcp", "--shards", "2")
	c.Found("a", "b", "c")
	c.Must("put", "k", "v")
	c.Host("b").Kill()
	c.Host("c").Kill()
	for _, name := range []string{"b", "c"} {
		c.Host("a").AwaitOutput(`"msg":"peer has fallen silent","host":"a","peer":"` + name + `"`)
	}
	noQuorum := regexp.MustCompile(`no quorum: .* b(,| and) c`)
	for _, args := range [][]string{{"put", "k", "w"}, {"get", "k"}, {"scan"}, {"backup", "FOLDER"}} {
		t.Run(args[0], func(t *testing.T) {
			t.Parallel()
			// On a loaded machine a short timeout can pass before the host answers.
			harness.Eventually(t, func() error {
				if args[0] == "backup" {
					args[1] = filepath.Join(t.TempDir(), "backup")
				}
				r := c.Run(append(args, "--timeout", "1s")...)
				t.Log(r.Stderr)
				if !noQuorum.MatchString(r.Stderr) || strings.Contains(r.Stderr, "context deadline") {
					return fmt.Errorf("%v", r)
				}
				return nil
			})
		})
	}
}
