package deploy

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/internal/testing/harness/netns"
)

var deploy = flag.Bool("deploy", false, "run the tests of the chart and the unit, which need root and the programs that .ci/deploy names")

// build makes the binary as deploy/Dockerfile does.
func build(t *testing.T) string {
	t.Helper()
	if !*deploy {
		t.Skip("give -deploy")
	}
	path := filepath.Join(t.TempDir(), "raft-host")
	cmd := exec.CommandContext(t.Context(), "go", "build", "-C", "../..", "-trimpath", "-o", path, "./cmd/raft-host")
	cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return path
}

func TestSystemdAcceptsTheUnit(t *testing.T) {
	// The unit's program must be installed, so it is, in a mount namespace of the check's own.
	const script = `mount --bind "$1" /usr/local/bin && systemd-analyze verify ../../deploy/raft-host.service`
	out, err := exec.CommandContext(t.Context(), "unshare", "--mount", "sh", "-c", script, "sh", filepath.Dir(build(t))).CombinedOutput()
	if err != nil || len(out) > 0 {
		t.Errorf("%v: %s", err, out)
	}
}

// A release is the chart, installed, with a client that keeps adding to a counter.
type release struct {
	*kubelet
	client *pod
	added  atomic.Int64
}

func TestTheChartRunsACluster(t *testing.T) {
	binary := build(t)
	network, err := netns.New(10)
	must(t, err)
	t.Cleanup(network.Close)
	api := startAPIServer(t, network.Hub)
	api.run("helm", "install", "store", chart, "--set", "image.tag=test,settings.shards=6,redis.enabled=true,env[0].name=OTEL_SERVICE_NAME,env[0].value=store")
	api.requireAdmitted("store")
	r := &release{kubelet: &kubelet{t: t, api: api, name: "store", binary: binary, network: network}}
	r.read()
	if env := r.container().Env; env[len(env)-1].Name != "OTEL_SERVICE_NAME" {
		t.Errorf("the pod lacks the variable that was given: %+v", env)
	}
	if grace := r.container().LivenessProbe.TerminationGracePeriodSeconds; grace == 0 || grace > 30 {
		t.Errorf("a host that does not answer gets %d seconds to stop, where 0 is the pod's whole wait", grace)
	}
	r.client = r.newPod("client", "")
	hosts := r.found()
	stopLoad := r.startLoad()

	for _, p := range slices.Backward(hosts) {
		r.stop(p)
		r.start(p)
		r.awaitReady(p)
	}
	r.requireWhole(hosts)

	r.scale(4)
	hosts = append(hosts, r.newPod("store-3", "zone-0"))
	r.start(hosts[3])
	r.awaitReady(hosts[3])
	r.requireWhole(hosts)

	r.stop(hosts[1])
	must(t, os.RemoveAll(filepath.Join(hosts[1].root, "var/lib/raft-host/data")))
	r.start(hosts[1])
	r.awaitReady(hosts[1])
	r.requireWhole(hosts)

	r.mustOperate("host", "drain", "store-3")
	r.scale(3)
	r.stop(hosts[3])
	r.mustOperate("host", "remove", "store-3")
	r.requireWhole(hosts[:3])

	stopLoad()
	if got := r.mustOperate("get", "counter"); got != fmt.Sprint(r.added.Load()) {
		t.Errorf("the counter is %s, after %d additions", got, r.added.Load())
	}
	r.mustOperate("verify")
}

// found starts the founders in a random order.
func (r *release) found() (hosts []*pod) {
	for i := range r.set.Spec.Replicas {
		hosts = append(hosts, r.newPod(fmt.Sprint("store-", i), fmt.Sprint("zone-", i)))
	}
	order := rand.Perm(len(hosts))
	r.t.Log("the founders start in the order", order)
	for n, i := range order {
		if r.start(hosts[i]); n == 0 && r.probe(hosts[i], r.container().ReadinessProbe) == nil {
			r.t.Fatal("a founder is ready alone")
		}
	}
	for _, p := range hosts {
		r.awaitReady(p)
	}
	return hosts
}

// scale requires that an upgrade of the chart leaves the secrets, and so the pods, as they are.
func (r *release) scale(replicas int) {
	secrets := func() []map[string][]byte {
		return []map[string][]byte{r.api.secret("store-key"), r.api.secret("store-tls"), r.api.secret("store-tokens")}
	}
	secretsBefore, template := secrets(), r.set.Spec.Template
	r.api.run("helm", "upgrade", "store", chart, "--reuse-values", "--set", fmt.Sprint("replicas=", replicas))
	if r.read(); r.set.Spec.Replicas != replicas || !reflect.DeepEqual(secrets(), secretsBefore) || !reflect.DeepEqual(r.set.Spec.Template, template) {
		r.t.Fatalf("scaling to %d gave %d, or changed the secrets or the pods", replicas, r.set.Spec.Replicas)
	}
}

// operator returns a function that runs a command with the admin's token, through the service.
func (r *release) operator() func(args ...string) (string, error) {
	writeFile(r.t, filepath.Join(r.client.root, "admin"), r.api.secret("store-tokens")["admin"])
	command := slices.Clip(r.container().Command)
	return func(args ...string) (string, error) {
		flags := []string{"--token-file=/admin", "--endpoints=store." + namespace + ".svc:7400", "--timeout=1m"}
		return r.exec(r.client, r.network.Hub, slices.Concat(command, args, flags)...)
	}
}

func (r *release) mustOperate(args ...string) string {
	r.t.Helper()
	out, err := r.operator()(args...)
	must(r.t, err)
	return out
}

func (r *release) startLoad() (stop func()) {
	var stopped atomic.Bool
	var running sync.WaitGroup
	operate := r.operator()
	running.Go(func() {
		for !stopped.Load() {
			if _, err := operate("incr", "counter"); err != nil {
				r.t.Error(err)
				return
			}
			r.added.Add(1)
		}
	})
	stop = func() {
		stopped.Store(true)
		running.Wait()
	}
	r.t.Cleanup(stop)
	return stop
}

// requireWhole waits, with the pods' own token, until the cluster is exactly these hosts, each
// in its zone and with replicas, and until the client has got on.
func (r *release) requireWhole(hosts []*pod) {
	r.t.Helper()
	in, program, added := hosts[0], r.container().Command[0], r.added.Load()
	harness.Eventually(r.t, func() error {
		out, err := r.exec(in, in.machine.Namespace, program, "host", "list", "--json")
		var list struct {
			Hosts []struct {
				Name, Zone string
				Replicas   int
			}
		}
		if err := errors.Join(err, json.Unmarshal([]byte(out), &list)); err != nil || len(list.Hosts) != len(hosts) || r.added.Load() == added {
			return fmt.Errorf("after %d additions the hosts are %s: %w", added, out, err)
		}
		for i, h := range list.Hosts {
			if h.Name != hosts[i].name || !slices.Contains(hosts[i].env, "POD_ZONE="+h.Zone) || h.Replicas == 0 {
				return fmt.Errorf("the hosts are %s", out)
			}
		}
		return nil
	})
	_, err := r.exec(in, in.machine.Namespace, program, "wait", "--timeout=1m")
	must(r.t, err)
}
